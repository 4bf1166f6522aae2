"""Terminal tables, the HTML report and the trace."""
