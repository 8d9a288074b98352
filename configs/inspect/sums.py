"""An Inspect task: adding two numbers of a given length."""

import random

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import generate


@task
def sums(digits: int = 3, samples: int = 50) -> Task:
    draw = random.Random(0)
    pairs = [[draw.randrange(10 ** (digits - 1), 10**digits) for _ in range(2)] for _ in range(samples)]
    dataset = [Sample(input=f"What is {a} + {b}? End with the number.", target=str(a + b)) for a, b in pairs]
    return Task(dataset=dataset, solver=generate(), scorer=match(numeric=True))
