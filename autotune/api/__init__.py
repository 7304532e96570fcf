"""The public functions.

Training imports these modules. So each function imports the search, the report and torch only when it needs them.
"""
