"""BLEU and ROUGE of one answer, as LLaMA-Factory defines them, from 0 to 100."""

import logging
import sys

import jieba
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from rouge_chinese import Rouge

_ROUGES = ("rouge-1", "rouge-2", "rouge-l")
METRICS = ("bleu-4", *_ROUGES)

jieba.setLogLevel(logging.WARNING)


def overlap(answer: str, label: str) -> dict[str, float]:
    """BLEU counts characters and ROUGE words, so that both serve for Chinese."""
    bleu = sentence_bleu(
        [list(label)], list(answer), smoothing_function=SmoothingFunction().method3
    )
    found = {"bleu-4": bleu} | dict.fromkeys(_ROUGES, 0.0)
    if answer.strip() and label.strip():
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(usual + len(answer) + len(label))  # it recurses once for each word
        try:
            (scores,) = Rouge().get_scores(" ".join(jieba.cut(answer)), " ".join(jieba.cut(label)))
        finally:
            sys.setrecursionlimit(usual)
        found |= {name: scores[name]["f"] for name in _ROUGES}
    return {name: 100.0 * value for name, value in found.items()}
