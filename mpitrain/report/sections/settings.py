"""The config of each run, with the differences marked."""

from operator import attrgetter

from mpitrain.config.keys import all_keys, section_of
from mpitrain.config.load import load_template
from mpitrain.config.schema import Config
from mpitrain.config.show import format_value
from mpitrain.report.markup import Html, join, note, table, tag
from mpitrain.report.runs import Run


def config_values(config: Config) -> dict[str, str]:
    keys = (key for key, field in all_keys().items() if not section_of(field))
    return {key: format_value(attrgetter(key)(config)) for key in keys}


def section(runs: list[Run]) -> Html | None:
    configs = [(run, config_values(run.config)) for run in runs if run.config]
    if not configs:
        return None
    defaults = config_values(load_template(None))
    (first_run, first), several = configs[0], len(configs) > 1
    baseline = first if several else defaults

    def row(key: str) -> list[str]:
        name = tag("span", key, title=" ".join((all_keys()[key].description or "").split()))
        values = (own[key] for _, own in configs)
        return [name, *(value if value == baseline[key] else tag("mark", value) for value in values)]

    differing = [key for key in defaults if any(own[key] != baseline[key] for _, own in configs)]
    changed = [key for key in defaults if first[key] != defaults[key] and key not in differing]
    header = ["key", *(run.label for run, _ in configs)]
    against = f"{first_run.name}'s" if several else "the default"
    remark = note(f"Keys that are not at their default. A marked value differs from {against}.")
    all_rows = tag("details", tag("summary", f"All {len(defaults)} keys"), table(header, map(row, defaults)))
    return join([remark, table(header, map(row, differing + changed)), all_rows])
