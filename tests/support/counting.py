import sys


def python_calls(function, *args, **kwargs):
    """How many functions one call of `function` calls, be they written in Python or in C."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")
