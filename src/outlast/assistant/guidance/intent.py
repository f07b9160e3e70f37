"""Asking the model what a message requests, in whichever language it is written."""

from typing import NamedTuple

from outlast.core.reply_guide import ScratchChat
from outlast.core.text import truncate_middle

_MAX_MESSAGE_LENGTH = 500
_INSTRUCTIONS = """\
Label what each message asks for.
code: write a script or a function
fix: change existing code
app: a server or a project of several files
text: an answer, explanation, review or prose"""
_EXAMPLES = {
    "What is 17% of 2,340?": "text",
    "Lots of photos here. Make me a script that renames them.": "code",
    "How should I repair tax.py?": "text",
    "tax.py plante, répare-le.": "fix",
    "Write a film script in plot.txt.": "text",
    "Build a todo API with tests and a Dockerfile.": "app",
    "Haz un programa que sume dos números.": "code",
    "Check tax.py for mistakes.": "text",
}

_RUN_INSTRUCTIONS = """\
Label each message.
execute: the program may be run
hold: the message says not to run or execute the program"""
_RUN_EXAMPLES = {
    "Write tax.py and try it.": "execute",
    "Make a script that empties the trash, but do not run it.": "hold",
    "Sort the list in a script. Don't use sorted().": "execute",
    "Corrige tax.py sin ejecutarlo.": "hold",
    "Only save deploy.sh. I will start it later.": "hold",
    "tax.py won't run. Repair it.": "execute",
    "Fais un script qui renomme mes photos.": "execute",
}
# SmolLM2 gives other negations, as in "Do not use recursion", up to 0.8.
_MIN_HOLD_PROBABILITY = 0.85


class Intent(NamedTuple):
    """The probability of each label."""

    code: float
    fix: float
    app: float
    text: float


async def estimate_intent(message: str, chat: ScratchChat) -> Intent:
    text = truncate_middle(message, _MAX_MESSAGE_LENGTH)
    return Intent(**await chat.classify_text(_INSTRUCTIONS, _EXAMPLES, text))


async def is_run_forbidden(message: str, chat: ScratchChat) -> bool:
    text = truncate_middle(message, _MAX_MESSAGE_LENGTH)
    probabilities = await chat.classify_text(_RUN_INSTRUCTIONS, _RUN_EXAMPLES, text)
    return probabilities["hold"] > _MIN_HOLD_PROBABILITY
