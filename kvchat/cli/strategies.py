"""`kvchat strategies`"""

import dataclasses
import inspect

from kvchat import ModelError, internals

from .output import explained, notice, write_line


def strategies() -> None:
    """List the cache strategies and their options.

    \b
      kvchat strategies
      kvchat chat -s keydiff:budget=1024
    """
    for name in internals.registered():
        try:
            cls = internals.strategy_class(name)
        except ModelError as error:
            notice(explained(error))
            continue
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        options = [
            f"{key}={kind.__name__.upper() if defaults[key] in (None, dataclasses.MISSING) else defaults[key]}"
            for key, kind in internals.option_types(cls).items()
        ]
        summary = (inspect.getdoc(cls) or "").partition("\n")[0]
        if options:
            summary += f" [{','.join(options)}]"
        write_line(f"{name:<18} {summary}")
