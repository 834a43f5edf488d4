"""What S3's errors mean for the user. A server's own words can quote the access key, so they are never passed on."""

from botocore import exceptions as boto
from obstore.exceptions import InvalidPathError

from infra.errors import InputError, StorageError

_LOGIN_ERRORS = (boto.SSOError, boto.TokenRetrievalError)
_REFUSALS = {
    "NoSuchBucket": "no such bucket",
    "InvalidAccessKeyId": "the access key is not known to the server",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "ExpiredToken": "the credentials have expired",
    "RequestTimeTooSkewed": "this machine's clock is wrong, so the server refuses its requests",
    "InvalidObjectState": "it is archived, as in Glacier; restore it first",
    "NotImplemented": "the server lacks a part of S3 that quickmri needs, such as conditional writes",
}
_DENIALS = ("AccessDenied", "403 Forbidden", "401 Unauthorized")


def is_passing(error: Exception) -> bool:
    """Return whether an error of boto3 may end by itself, as an outage or throttling does."""
    if isinstance(error, boto.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        return status == 429 or (status >= 500 and status != 501)
    return isinstance(error, boto.ConnectionError | boto.HTTPClientError) and not is_untrusted(error)


def is_untrusted(error: Exception) -> bool:
    """Return whether an error of boto3 is about the server's certificate."""
    return isinstance(error, boto.SSLError) and "certificate" in str(error).lower()


def credentials_error(error: Exception, place: str) -> Exception:
    """Return what to tell the user when boto3 could not get credentials."""
    if isinstance(error, _LOGIN_ERRORS):
        return InputError(f"{place}: the AWS login is missing or has expired; run `aws sso login`")
    if is_passing(error):
        return StorageError(f"{place}: the service that gives the AWS credentials is unreachable or failing")
    cause = error.response["Error"].get("Code") if isinstance(error, boto.ClientError) else error
    return InputError(f"{place}: the AWS credentials cannot be loaded ({cause})")


def refusal(error: Exception, has_credentials: bool) -> str | None:
    """Return why a request was refused, or None if it merely failed."""
    if isinstance(error, InvalidPathError) or "parse path" in str(error):
        return "a key cannot be used if it has '//', '/./' or a control character; rename it"
    for code, cause in _REFUSALS.items():
        if code in str(error):
            return cause
    if isinstance(error, FileNotFoundError):
        return error.strerror or "no such key"
    if not any(code in str(error) for code in _DENIALS):
        return None
    if has_credentials:
        return "access denied; check the AWS keys or profile"
    return "access denied, and there are no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID with its secret"
