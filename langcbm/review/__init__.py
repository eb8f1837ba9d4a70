"""The page on which reviewers check and correct results, the correction log, and the export."""
