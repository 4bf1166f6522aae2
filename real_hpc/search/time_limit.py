"""Says when one iteration is longer than a job, which could then never save anything."""

from real_hpc.errors import UserError, warn

USUAL_RESPONSE_SHARE = 0.2
"""Of the length limit. Without known lengths, every response is priced at that limit."""


def check_iteration_fits_job(seconds: float | None, job_minutes: float | None, knows_lengths: bool) -> None:
    if not seconds or not job_minutes or seconds <= 60 * job_minutes:
        return
    problem = f"one iteration takes about {seconds / 60:,.0f} minutes, and a job's limit is {job_minutes:g}"
    remedy = "Raise cluster.time_minutes, add cluster.nodes, or lower batch_size"
    if knows_lengths:
        raise UserError(f"{problem}. {remedy}")
    message = f"if all responses reach their limit, {problem}. {remedy}; or give lengths.mean_response"
    if USUAL_RESPONSE_SHARE * seconds > 60 * job_minutes:
        raise UserError(message)
    warn(message)
