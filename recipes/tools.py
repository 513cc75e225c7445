"""The tool of the recipe for tools. The model is shown its name, its type hints and its docstring."""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)
