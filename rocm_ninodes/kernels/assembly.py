"""Reading the assembly that Triton makes for an AMD GPU."""


def loop_lengths(assembly: str) -> list[float]:
    """For each innermost loop that multiplies on the matrix units: its instructions for each WMMA."""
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
    counts = {loop: count for loop in loops if (count := sum("v_wmma" in code[index] for index in loop))}
    return [
        len(loop) / count
        for loop, count in counts.items()
        if not any(other != loop and other.start >= loop.start and other.stop <= loop.stop for other in counts)
    ]
