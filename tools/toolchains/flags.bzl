"""A command-line switch."""

bool_flag = rule(implementation = lambda _: [], build_setting = config.bool(flag = True))
