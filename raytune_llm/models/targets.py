"""Which of a model's linear maps an adapter reaches, and how to name exactly those to PEFT.

A linear map is a linear layer, or a weight that stacks one matrix for each expert. `lora_target`
chooses among those of the text decoder. A vision tower or projector that is not frozen has all its
linear layers adapted, and the head is never a target.
"""

import ast
import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from raytune_llm.errors import UserError
from raytune_llm.models.base import DIRECT, WeightAccess
from raytune_llm.models.families import REFUSED_BY_PEFT
from raytune_llm.models.parts import decoder_path, is_composite, is_within
from raytune_llm.models.renaming import PEFT_PREFIX, NameMap

ALL = (("all",), ("all-linear",))

_SELECTOR = re.compile(r"Router|(Gating|Indexer)$")  # in a class's name
# Some decoders hold a tower, or layers that attend to one.
_NOT_FOR_TEXT = re.compile(r"vis(ion|ual)|image|audio|perceiver|^(cross_?att\w*n|encoder_attn)$")
# The names that experts' matrices have in checkpoints, which PEFT and users still go by.
_UNFUSED = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


class Obstacle(Enum):
    """Why a linear map gets no adapter. Each value completes "left out, because ..."."""

    SELECTS = "it routes tokens or picks keys"
    UNREACHED = "text does not reach it"
    NOT_CALLED = "its parent reads its weight without calling it, which would skip an adapter"
    NOT_PLAIN = "it is not one plain matrix product"
    SHARED = "several layers share its weight, so their adapters could not be merged"
    REFUSED = "in this family, PEFT refuses its adapter or could not load it"
    PACKED = "PEFT cannot adapt experts that are stored in this way"
    NEEDS_LORA = "PEFT gives experts only a plain LoRA, with no dropout"
    SAMPLED_OUTSIDE = "vLLM or a rollout server samples, and is sent no adapter of experts"


# No one who asks for `all` means these, so leaving them out is no surprise.
NOT_IN_ALL = (Obstacle.SELECTS, Obstacle.UNREACHED)


class LinearMap(NamedTuple):
    name: str  # of the layer, or of the experts' weight
    is_stacked: bool = False
    obstacle: Obstacle | None = None

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0] if self.is_stacked else self.name

    @property
    def names(self) -> list[str]:
        """All that it answers to. Fused experts also go by their module and their parts."""
        if not self.is_stacked:
            return [self.name]
        parts = _UNFUSED.get(self.name.rpartition(".")[2], ())
        return [self.name, self.module, *(f"{self.module}.{part}" for part in parts)]


def linear_maps(model: Any, access: WeightAccess = DIRECT) -> list[LinearMap]:
    """Every linear map of the text decoder."""
    path = decoder_path(model)
    refused = REFUSED_BY_PEFT.get(model.config.model_type, ())
    decoder = model.get_submodule(path)
    weights = dict(decoder.named_parameters(path, remove_duplicate=False))
    uses = Counter(id(m.weight) for m in decoder.modules() if isinstance(m, nn.Linear))

    def checked(each: LinearMap) -> LinearMap:
        if each.name.endswith(refused):
            return each._replace(obstacle=Obstacle.REFUSED)
        weight = weights.get(f"{each.name}.weight")
        is_shared = weight is not None and uses[id(weight)] > 1
        return each._replace(obstacle=each.obstacle or Obstacle.SHARED) if is_shared else each

    return list(map(checked, _maps_in(decoder, path, access)))


def plain_layers(model: Any, is_wanted: Callable[[str], bool]) -> list[LinearMap]:
    """The linear layers that can take an adapter, among the modules with a wanted name."""
    return [
        LinearMap(name)
        for path, parent in model.named_modules()
        for last, child in parent.named_children()
        if _is_linear(child)
        and is_wanted(name := f"{path}.{last}".lstrip("."))
        and not isinstance(parent, nn.MultiheadAttention)  # it does not call its `out_proj`
        and last not in _read_directly(parent)
        and _is_plain(child)
    ]


def _maps_in(
    parent: nn.Module, path: str, access: WeightAccess, inherited: Obstacle | None = None
) -> Iterator[LinearMap]:
    if is_experts(parent):
        for name, weight in parent.named_parameters(path, recurse=False):
            if len(shape := access.shape(weight)) >= 2 and "bias" not in name.rpartition(".")[2]:
                is_plain = len(shape) == 3 and weight.is_floating_point() and weight.itemsize > 1
                yield LinearMap(name, True, inherited or (None if is_plain else Obstacle.PACKED))
    for name, child in parent.named_children():
        obstacle = inherited or (Obstacle.SELECTS if _selects(parent, name, child) else None)
        if _NOT_FOR_TEXT.search(name) or _only_attends_across(child):
            if any(map(_is_linear, child.modules())):
                yield LinearMap(f"{path}.{name}", False, Obstacle.UNREACHED)
        elif _is_linear(child):
            if not obstacle and name in _read_directly(parent):
                obstacle = Obstacle.NOT_CALLED
            if not obstacle and not _is_plain(child):
                obstacle = Obstacle.NOT_PLAIN
            yield LinearMap(f"{path}.{name}", False, obstacle)
        elif obstacle and any(len(access.shape(w)) == 2 for w in child.parameters(recurse=False)):
            yield LinearMap(f"{path}.{name}", False, obstacle)  # a router with a bare matrix
        else:
            yield from _maps_in(child, f"{path}.{name}", access, obstacle)


def is_experts(module: nn.Module) -> bool:
    """Whether a module's own weights, if it has any, are those of several experts."""
    # transformers sets the attribute on every class that follows its experts interface.
    is_named = re.search("Expert(?!.*Norm)", type(module).__name__)
    return hasattr(module, "is_transposed") or bool(is_named)


def _is_linear(module: nn.Module) -> bool:
    """GPTQ's and AWQ's layers are known by their packed weight."""
    return isinstance(module, nn.Linear | transformers.Conv1D) or hasattr(module, "qweight")


def _only_attends_across(layer: nn.Module) -> bool:
    return hasattr(layer, "cross_attn") and not hasattr(layer, "self_attn")


def _selects(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """Whether a module chooses or weighs experts, or picks the keys of sparse attention."""
    if any(map(is_experts, child.modules())) or hasattr(child, "experts"):
        return False
    if name == "router" or _SELECTOR.search(type(child).__name__):
        return True
    # Beside experts, one output is the weight of a shared expert.
    return hasattr(parent, "experts") and (name == "gate" or getattr(child, "out_features", 0) == 1)


def _is_plain(layer: Any) -> bool:
    """A model's own subclass of `nn.Linear` may take and give other shapes than its adapter."""
    if not (isinstance(layer, nn.Linear) and ".modeling_" in type(layer).forward.__module__):
        return True
    weight = torch.empty(layer.out_features, layer.in_features, device="meta")
    x = weight.new_empty(1, 3, layer.in_features)
    weights: dict[str, Any] = {"weight": weight, "bias": None}
    try:
        output = torch.func.functional_call(layer, weights, x)
    except (RuntimeError, TypeError):
        return False
    return getattr(output, "shape", None) == (1, 3, layer.out_features)


def _read_directly(parent: nn.Module) -> frozenset[str]:
    """The children whose whole weight a module computes with, or that it reads and never calls.

    Its source is read, because the branch that does so may run only with a GPU's fused kernel.
    """
    kind: Any = type(parent)
    return _read_by_class(kind)


@cache
def _read_by_class(kind: Any) -> frozenset[str]:
    methods = [
        inspect.unwrap(method)
        for base in kind.__mro__
        if not base.__module__.startswith("torch.") and not hasattr(base, "from_pretrained")
        for name, method in vars(base).items()
        if inspect.isfunction(method) and not re.search("init|reset", name)
    ]
    if not any("weight" in method.__code__.co_names for method in methods):
        return frozenset()
    nodes = [node for method in methods for node in _syntax_of(method)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    handed = [
        argument
        for call in calls
        if ast.unparse(call.func) != "isinstance"
        for argument in (*call.args, *(keyword.value for keyword in call.keywords))
    ]
    handed += [side for n in nodes if isinstance(n, ast.BinOp) for side in (n.left, n.right)]
    called = _children([call.func for call in calls], "")
    return frozenset(_children(handed, ".weight") | _children(nodes, ".weight") - called)


def _syntax_of(function: Any) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):
        return ()


def _children(nodes: Iterable[ast.AST], ending: str) -> set[str]:
    """Each `name` for which one of the nodes is `self.name`, followed by `ending`."""
    texts = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    pattern = re.compile(rf"self\.(\w+){re.escape(ending)}")
    return {match[1] for text in texts if (match := pattern.fullmatch(text))}


def named_maps(model: Any, maps: Sequence[LinearMap], wanted: Sequence[str]) -> list[LinearMap]:
    """The maps that `lora_target` stands for, with those among them that get no adapter."""
    if wanted in ALL:
        return list(maps)
    chosen: dict[str, LinearMap] = {}
    for target in wanted:
        found = [each for each in maps if ending_in(target, each.names)]
        if not found:
            known = sorted({each.name.rpartition(".")[2] for each in maps if not each.obstacle})
            raise UserError(
                f"`lora_target` {target} matches no layer of the language model. "
                f"Use `all`, or some of: {', '.join(known)}."
            )
        if all(_is_linear_router(model, each) for each in found):  # so it was meant
            found = [each._replace(obstacle=None) for each in found]
        chosen |= {each.name: each for each in found}
    return [chosen[each.name] for each in maps if each.name in chosen]


def _is_linear_router(model: Any, found: LinearMap) -> bool:
    if found.obstacle is not Obstacle.SELECTS:
        return False
    path, _, name = found.name.rpartition(".")
    parent = model.get_submodule(path)
    layer = getattr(parent, name)
    return _is_linear(layer) and _is_plain(layer) and name not in _read_directly(parent)


def ending_in(wanted: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{wanted}")]


def peft_names(model: Any, chosen: Collection[str]) -> list[str]:
    """The shortest endings that match these modules or weights of the model, and nothing else.

    PEFT matches by ending, over the whole model. In a mixture it also takes an ending that fused
    experts once had, such as `gate_proj`, to mean those, so a layer gets no such ending.
    """
    others = {name for name, _ in model.named_modules(remove_duplicate=False)}
    for path, module in model.named_modules():
        for name, _ in module.named_parameters(path, recurse=False):
            others.update(LinearMap(name, is_experts(module)).names)
    if is_composite(model.config):
        # The text-only class has the decoder under `model`. An adapter that matched there too
        # would load with none of its weights, and PEFT would only warn.
        inside = f"{decoder_path(model)}."
        others.update(["model." + n.removeprefix(inside) for n in chosen if n.startswith(inside)])
    taken = {ending for name in others.difference(chosen) for ending in _endings(name)}
    alike = defaultdict(list)  # by the name without its numbers, so that all layers read the same
    for name in chosen:
        alike[re.sub(r"\.\d+(?=\.|$)", ".*", name)].append(name)
    found: set[str] = set()
    for names in alike.values():
        by_length = zip(*map(_endings, names), strict=True)
        found.update(next(filter(taken.isdisjoint, by_length), names))
    return sorted(found)


def targets_of_lora(
    model: Any, shapes: Mapping[str, Sequence[int]], scale: float
) -> dict[str, Any]:
    """PEFT's arguments that give the language model a LoRA whose weights have these shapes."""
    renamed, modules = NameMap(model, PEFT_PREFIX), dict(model.named_modules())
    layers, ranks = set(), {}
    for key, shape in shapes.items():
        path, is_factor, _ = renamed(key).partition(".lora_A.")
        if not is_factor or is_within(path, renamed.towers):
            continue
        name = path.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
        if name not in modules or _is_linear(modules[name]):
            layers.add(name)
            continue
        # PEFT wraps such a module once for each of its matrices, and the last one is outermost.
        own = modules[name].named_parameters(name, recurse=False)
        matrices = [(n, w) for n, w in own if w.ndim > 1 and "bias" not in n.rpartition(".")[2]]
        name, weight = matrices[-1 - path.count(".base_layer")]
        ranks[name] = shape[0] // weight.shape[:-2].numel()
    return {
        "target_modules": peft_names(model, layers),
        "target_parameters": peft_names(model, ranks) or None,
        "rank_pattern": ranks,
        "alpha_pattern": {name: scale * rank for name, rank in ranks.items()},
    }


def _endings(name: str) -> Iterator[str]:
    """From the shortest to the whole name, but none that starts with a number."""
    steps = name.split(".")
    starts = reversed(range(len(steps)))
    return (".".join(steps[start:]) for start in starts if not steps[start].isdigit())


def kinds_of(names: Iterable[str]) -> dict[str, int]:
    """How many of the names there are of each kind: what follows the number of the layer."""
    inside = (re.split(r"\.\d+\.", n, maxsplit=1)[1:] or [n.rpartition(".")[2]] for n in names)
    return dict(Counter(re.sub(r"\.\d+\.", ".*.", name) for (name,) in inside))
