"""Counts kernels, and the bytes that they read and write, in the text of an optimized program."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_PARTIAL_WRITES = {"dynamic-update-slice": 1, "scatter": 2}  # and the operand with the new values


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: list[str]
    attributes: str

    @property
    def nbytes(self) -> int:
        arrays = _ARRAY.findall(self.shape)
        if self.operation == "custom-call":
            arrays = arrays[:-1] or arrays  # a library's last result is its workspace
        return sum(
            int(bits or 8) * math.prod(map(int, filter(None, sizes.split(",")))) // 8
            for bits, sizes in arrays
        )

    @property
    def trips(self) -> int | None:
        """A loop's count, if the compiler knows it. Otherwise the host waits for each iteration."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else None

    def called(self, role: str) -> list[str]:
        """The computations that it names as its "body", "calls" and so on."""
        found = re.search(rf"\b{role}=(\{{[^}}]*\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


class Kernel(NamedTuple):
    instruction: Instruction
    launches: int
    traffic: int  # bytes, in all its launches


class Module:
    """A program, from `Compiled.as_text`. Its computations are known by their names."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(", line):
                current = self._computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                name, shape, operation, operands, attributes = found.groups()
                names = re.findall(r"%([\w.-]+)", operands) or [operands]
                current[name] = Instruction(name, shape, operation, names, attributes)

    def loops(self, computation: str) -> list[Instruction]:
        """The outermost loops of a computation."""
        found = []
        for one in self._computations[computation].values():
            if one.operation == "while":
                found.append(one)
            elif one.operation in ("call", "conditional"):
                found += [loop for inner in _branches(one) for loop in self.loops(inner)]
        return found

    def iteration(self, loop: Instruction) -> list[Kernel]:
        """The kernels of one iteration of a loop."""
        return self.kernels(*loop.called("body"))

    def kernels(self, computation: str) -> list[Kernel]:
        """The kernels of one run. A loop of unknown length counts once, and so does each branch."""
        instructions, found = self._computations[computation], []
        for one in instructions.values():
            if one.operation == "while":
                trips = one.trips or 1
                found += [Kernel(k, n * trips, b * trips) for k, n, b in self.iteration(one)]
            elif one.operation in ("call", "conditional"):
                found += [kernel for inner in _branches(one) for kernel in self.kernels(inner)]
            elif one.operation in ("fusion", "fusion-start"):
                found.append(Kernel(one, 1, self._fused_traffic(*one.called("calls"))))
            elif one.operation not in _NO_KERNEL and not one.operation.endswith("-done"):
                read = sum(instructions[n].nbytes for n in one.operands if n in instructions)
                found.append(Kernel(one, 1, one.nbytes + read))
        return found

    def _fused_traffic(self, computation: str) -> int:
        """Operands and results. Of an array that is only sliced, or updated in place, that part."""
        instructions = self._computations[computation]

        def read(array: Instruction) -> int:
            total = 0
            for user in (one for one in instructions.values() if array.name in one.operands):
                is_source = user.operands[0] == array.name
                if user.operation == "bitcast":
                    total += read(user)
                elif is_source and user.operation in _PARTIAL_READS:
                    total += user.nbytes
                elif not (is_source and user.operation in _PARTIAL_WRITES):
                    return array.nbytes
            return min(total, array.nbytes)

        def written(result: Instruction) -> int:
            if result.operation in ("tuple", "bitcast"):
                return sum(written(instructions[name]) for name in result.operands)
            if position := _PARTIAL_WRITES.get(result.operation):
                return instructions[result.operands[position]].nbytes
            return result.nbytes

        *_, root = instructions.values()
        parameters = [one for one in instructions.values() if one.operation == "parameter"]
        return sum(map(read, parameters)) + written(root)


def _branches(instruction: Instruction) -> list[str]:
    roles = ("to_apply", "branch_computations", "true_computation", "false_computation")
    return [name for role in roles for name in instruction.called(role)]
