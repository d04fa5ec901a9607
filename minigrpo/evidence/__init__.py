"""Whether training helped: evaluation, statistics, the audit, general ability and the report."""
