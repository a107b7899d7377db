"""Reading the assembly that Triton makes for an AMD GPU."""


def matrix_loops(assembly: str) -> list[list[str]]:
    """The instructions of each innermost loop that multiplies on the matrix units."""
    lines = [line.partition(";")[0].strip() for line in assembly.partition(".Lfunc_end")[0].splitlines()]
    code: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for line in filter(None, lines):
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif not line.startswith("."):
            code.append(line)
            if "branch" in line and (start := labels.get(line.split()[-1])) is not None:  # it jumps back
                loops.append(range(start, len(code)))
    loops = [loop for loop in loops if any("v_wmma" in code[index] for index in loop)]
    return [
        code[loop.start : loop.stop]
        for loop in loops
        if not any(other != loop and other.start >= loop.start and other.stop <= loop.stop for other in loops)
    ]


def loop_lengths(assembly: str) -> list[float]:
    """For each such loop, its instructions for each WMMA."""
    return [len(loop) / sum("v_wmma" in line for line in loop) for loop in matrix_loops(assembly)]
