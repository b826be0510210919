"""Starts a job's processes and ends all of them, whatever happens. Nothing here imports torch at import time.

The launcher starts one *agent* for each host, and talks to it through a pipe. The agent owns that host's workers.
"""
