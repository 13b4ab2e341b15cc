"""The steps of `export_gguf`: choose a converter before any work, then write, quantise, compare."""

import copy
import logging
import tempfile
from pathlib import Path
from typing import Any

from raytune_llm.data.chat.load import save_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.gguf import writer
from raytune_llm.models.gguf.comparison import ANSWER_TOKENS, Logits, compare, conversations
from raytune_llm.models.gguf.llama_cpp import CONVERTER, LlamaCpp
from raytune_llm.models.gguf.modelfile import modelfile
from raytune_llm.models.gguf.vocabulary import describe_chat
from raytune_llm.models.parts import tower_paths
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)

_INSTALL = "Install llama.cpp, and put it on PATH or set `llama_cpp_dir`."


class GgufExport:
    """Creating it refuses a model or a type that cannot be written, without loading weights."""

    def __init__(
        self, kind: str, llama_cpp_dir: str | None, source: ModelSource, template: ChatTemplate
    ) -> None:
        self._kind, self._template, self._tools = kind, template, LlamaCpp.find(llama_cpp_dir)
        if source.labels:
            raise UserError(
                "`export_gguf` is for a model that writes text, and this one scores it."
            )
        if kind not in writer.DIRECT_TYPES and not self._tools.quantizer:
            direct = ", ".join(writer.DIRECT_TYPES)
            raise UserError(f"{kind} needs llama-quantize, unlike {direct}. {_INSTALL}")
        if kind not in writer.DIRECT_TYPES and not self._tools.has_type(kind):
            raise UserError(f"{self._tools.quantizer} has no type {kind}. See its --help.")
        self._chat = describe_chat(template)
        self._uses_converter = self._choose_converter(source)

    @property
    def bytes_per_weight(self) -> float:
        """On the disk at the peak, when a file may lie beside the one that it is made from."""
        if self._kind not in writer.DIRECT_TYPES:
            return 4 if self._uses_converter else 3
        return {"f32": 4, "q8_0": 1.1}.get(self._kind, 2) * (1 + self._uses_converter)

    def write(
        self, model: Any, logits: Logits, folder: Path, name: str
    ) -> tuple[str, dict[str, float]]:
        """Adds the files to `folder`, which `model` was loaded from. Gives a report and figures."""
        file = folder / f"model-{self._kind}.gguf"
        if self._kind in writer.DIRECT_TYPES:
            self._convert(model, file, self._kind, name)
        else:
            wide = "bf16" if str(model.dtype) == "torch.bfloat16" else "f16"
            self._convert(model, unquantized := folder / "unquantized.gguf", wide, name)
            self._tools.quantize(unquantized, file, self._kind)
            unquantized.unlink()

        by = CONVERTER if self._uses_converter else "the built-in writer"
        lines = [f"Wrote {file.name} ({file.stat().st_size / 1e9:.2g} GB) with {by}."]
        if tower_paths(model):
            lines.append("It holds only the language model, so it takes no images or audio.")
        if text := modelfile(self._template, file.name, model.generation_config):
            (folder / "Modelfile").write_text(text, encoding="utf-8")
            lines.append("For Ollama, run `ollama create NAME` in this folder.")
        else:
            lines.append("There is no Modelfile: this chat template has no simple form in Ollama.")
        if not self._tools.server:
            lines.append(f"It is not checked, for lack of llama-server. {_INSTALL}")
            return "\n".join(lines), {}

        rows = len(model.get_output_embeddings().weight)
        prompts = map(self._template.prompt_ids, conversations(self._template, rows))
        with self._tools.serving(file, max(map(len, prompts)) + 2 * ANSWER_TOKENS) as server:
            comparison = compare(server, self._template, logits, rows, self._kind)
        return "\n".join([*lines, str(comparison)]), comparison.figures

    def _convert(self, model: Any, file: Path, kind: str, name: str) -> None:
        if not self._uses_converter:
            writer.write_gguf(model, self._template, file, kind, name)
            return
        converted = file.with_name("converted.gguf")
        self._tools.convert(file.parent, converted, "--outtype", kind, "--model-name", name)
        writer.copy_with(converted, file, self._chat)
        converted.unlink()

    def _choose_converter(self, source: ModelSource) -> bool:
        """Whether to use llama.cpp's. If that is missing or refuses the model, ours is next."""
        model, refusal = load_meta_model(source, None), None
        if self._tools.converter:
            try:
                self._try_converter(model, source)
                return True
            except UserError as error:
                refusal = error
        try:
            writer.describe(model, self._template)
        except UserError as error:
            advice = refusal or (
                f"llama.cpp's {CONVERTER} takes many more models. Clone llama.cpp, and set "
                "`llama_cpp_dir` to that folder."
            )
            raise UserError(f"{source.name} cannot become a GGUF: {error}.\n{advice}") from None
        if refusal:
            log.warning("%s\nThe built-in writer takes this model, and is used instead.", refusal)
        return False

    def _try_converter(self, model: Any, source: ModelSource) -> None:
        """On the config and the tokenizer alone."""
        with tempfile.TemporaryDirectory(prefix="raytune-llm-") as scratch:
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__]
            config.save_pretrained(folder := Path(scratch))
            save_template(self._template, source.tokenizer, folder)
            self._tools.convert(folder, folder / "trial.gguf", "--vocab-only", "--outtype", "f16")
