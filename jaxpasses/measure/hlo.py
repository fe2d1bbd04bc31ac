"""The instructions of a compiled program, as far as a profile needs them."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = .*? ([a-z][a-z\-]*)\(")
_OPERAND = re.compile(r"%([^\s,)]+)")
_CALLED = re.compile(r"(?:calls|to_apply|body|condition|(?:true|false)_computation)=%([^\s,]+)")
_BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')


class Instruction(NamedTuple):
    name: str
    opcode: str
    op_name: str
    calls: list[str]


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = collections.defaultdict(list)
        self.instructions: dict[str, Instruction] = {}
        self._first_reader: dict[str, Instruction] = {}
        computation = ""
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                computation = header[1]
            elif found := _INSTRUCTION.match(line):
                branches = [name.strip(" %") for listed in _BRANCHES.findall(line) for name in listed.split(",")]
                op_name = next(iter(_OP_NAME.findall(line)), "")
                instruction = Instruction(found[1], found[2], op_name, branches or _CALLED.findall(line))
                self.instructions[instruction.name] = instruction
                self.computations[computation].append(instruction)
                for operand in _OPERAND.findall(line, found.end()):
                    self._first_reader.setdefault(operand, instruction)

    def within(self, instruction: Instruction) -> Iterator[Instruction]:
        """All that it calls, at any depth."""
        for computation in instruction.calls:
            for inner in self.computations[computation]:
                yield inner
                yield from self.within(inner)

    def downstream(self, instruction: Instruction) -> Iterator[Instruction]:
        """Itself, its first reader, and so on."""
        current: Instruction | None = instruction
        while current:
            yield current
            current = self._first_reader.get(current.name)
