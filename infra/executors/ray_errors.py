"""The true cause behind one of Ray's errors."""

from ray.exceptions import RayActorError, RayError, RayTaskError, RuntimeEnvSetupError

from infra.executors import CRASHED, SAME_SOFTWARE, Failure, failure_from


def failure_from_ray(error: RayError) -> Failure:
    """Blame memory only if a process vanished. A worker that could not start or raised an error says why."""
    if isinstance(error, RayTaskError):
        return failure_from_ray(error.cause) if isinstance(error.cause, RayError) else failure_from(error.cause)
    never_started = isinstance(error, RayActorError) and error.actor_init_failed
    if never_started or isinstance(error, RuntimeEnvSetupError) or "Traceback" in str(error):
        cause = str(error).strip().splitlines()[-1]
        return Failure(f"a worker could not start ({cause[:300]}); {SAME_SOFTWARE}", True, str(error))
    return Failure(CRASHED.reason, True, str(error))
