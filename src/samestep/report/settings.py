"""The keys of the report."""

from samestep.settings import Settings, key


class ReportSettings(Settings):
    samples: bool = key(
        True, "Show samples of your data, such as the worst mistakes. false also keeps them out of details.json"
    )
