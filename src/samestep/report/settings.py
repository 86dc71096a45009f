"""The keys of the report."""

from samestep.settings import Settings, key


class ReportSettings(Settings):
    samples: bool = key(
        True, "Show samples of the data, such as the worst mistakes. false: details.json has none either"
    )
