"""S3 and the stores that imitate it, through boto3, which reads all of AWS's own settings."""

import base64
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, IncompleteReadError, ResponseStreamingError

from gearsweep_workers.files.remote_stores import TIMEOUT_SECONDS, Stat, Store, dated_stat

_PART_BYTES = 64 << 20
"""A larger file goes in parts. boto3 enlarges them where there would be over 10,000."""
_PARTS_IN_FLIGHT = 4
_CLIENT_SECONDS = 300
"""A client reads `~/.aws/credentials` once, and a long sweep may outlive the keys there."""
_connecting = threading.Lock()


class S3Store(Store):
    def __init__(self, client: Any) -> None:
        self._client = client
        self._in_parts = TransferConfig(
            multipart_threshold=_PART_BYTES,
            multipart_chunksize=_PART_BYTES,
            max_concurrency=_PARTS_IN_FLIGHT,
            preferred_transfer_client="classic",  # The other one ignores the client's settings.
        )

    def stat(self, url: str) -> Stat | None:
        if _object(url)["Key"]:
            with suppress(FileNotFoundError):
                found = _existing(self._client.head_object, url)
                return dated_stat(found["ContentLength"], found["LastModified"])
        return None

    def list_names(self, url: str) -> list[str]:
        paths = []
        for page in self._pages(url, Delimiter="/"):
            paths += [folder["Prefix"] for folder in page.get("CommonPrefixes", ())]
            paths += [file["Key"] for file in page.get("Contents", ())]
        names = (path.removeprefix(_prefix(url)).rstrip("/") for path in paths)
        return list(filter(None, names))

    def list_files(self, url: str) -> dict[str, Stat]:
        prefix = _prefix(url)
        return {
            file["Key"].removeprefix(prefix): dated_stat(file["Size"], file["LastModified"])
            for page in self._pages(url)
            for file in page.get("Contents", ())
            if not file["Key"].endswith("/")  # Some tools mark a folder with an empty object.
        }

    def read(self, url: str, count: int | None) -> bytes:
        if count is None:
            return self.read_tagged(url)[0]
        try:
            found = _existing(self._client.get_object, url, Range=f"bytes=0-{count}")
        except ClientError as error:
            if _status(error) == 416:  # An empty file has no range.
                return b""
            raise
        return bytes(found["Body"].read()[:count])

    def write(self, url: str, data: bytes | memoryview) -> None:
        self._client.put_object(**_object(url), Body=bytes(data))

    def download(self, url: str, target: Path) -> None:
        found = self._get_whole(url)
        with closing(found["Body"]) as body, target.open("wb") as file:
            if found["ContentLength"] <= _PART_BYTES:
                shutil.copyfileobj(body, file)
            else:
                body.close()
                self._client.download_fileobj(**_object(url), Fileobj=file, Config=self._in_parts)
        if target.stat().st_size != found["ContentLength"]:
            raise OSError("the download was cut short")

    def upload(self, source: Path, url: str) -> None:
        if source.stat().st_size > _PART_BYTES:
            self._client.upload_file(str(source), **_object(url), Config=self._in_parts)
            return
        with source.open("rb") as file:  # `upload_file` would start threads for each small file.
            self._client.put_object(**_object(url), Body=file)

    def copy(self, url: str, target: str) -> None:
        try:
            self._client.copy_object(CopySource=_object(url), **_object(target))
        except ClientError:  # Each store has its own limit for one copy, and its own refusal.
            _existing(self._client.head_object, url)
            self._client.copy(_object(url), **_object(target), Config=self._in_parts)

    def remove(self, url: str) -> None:
        self._client.delete_object(**_object(url))

    def remove_tree(self, url: str) -> None:
        for page in self._pages(url):
            if keys := [{"Key": file["Key"]} for file in page.get("Contents", ())]:
                answer = self._client.delete_objects(
                    Bucket=_object(url)["Bucket"], Delete={"Objects": keys, "Quiet": True}
                )
                for refusal in answer.get("Errors", ()):
                    raise OSError(f"{refusal['Key']} was not removed: {refusal['Code']}")

    def read_tagged(self, url: str) -> tuple[bytes, str]:
        found = self._get_whole(url)
        return found["Body"].read(), found.get("ETag", "")

    def write_if(self, url: str, data: bytes, tag: str | None) -> bool | None:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            self._client.put_object(**_object(url), Body=data, **condition)
        except ClientError as error:
            if (status := _status(error)) in (400, 501):
                return None
            if status not in (404, 409, 412):
                raise
            with suppress(FileNotFoundError):
                if status == 412 and self.read_tagged(url)[1] == tag:
                    return None  # This store fails even a condition that holds.
            return False
        return True

    def recover(self, error: Exception) -> bool:
        """boto3 repeats a request that fails, but not one whose answer breaks off."""
        return isinstance(error, ResponseStreamingError | IncompleteReadError)

    def _get_whole(self, url: str) -> Any:
        found = _existing(self._client.get_object, url)
        if found["ResponseMetadata"]["HTTPStatusCode"] == 206:
            raise OSError("the server sent only a part of the file")
        return found

    def _pages(self, url: str, **options: str) -> Iterator[Any]:
        with suppress(self._client.exceptions.NoSuchBucket):
            yield from self._client.get_paginator("list_objects_v2").paginate(
                Bucket=_object(url)["Bucket"], Prefix=_prefix(url), **options
            )


def s3_store() -> Store:
    settings = [(name, os.environ[name]) for name in os.environ if name.startswith("AWS_")]
    with _connecting:  # Else each of many threads would make a client of its own.
        return _connect(frozenset(settings), time.monotonic() // _CLIENT_SECONDS)


@lru_cache(maxsize=1)
def _connect(*until_these_change: object) -> Store:
    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,  # For public buckets.
        # Checksums come in `aws-chunked` uploads, which Huawei OBS and Alibaba OSS refuse.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"mode": "standard"},
        read_timeout=TIMEOUT_SECONDS,
        max_pool_connections=32,
    )
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    bare_host = endpoint and "://" not in endpoint
    client = session.client(
        "s3", endpoint_url=f"https://{endpoint}" if bare_host else None, config=config
    )
    client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
    return S3Store(client)


def _add_md5(request: Any, **_: object) -> None:
    """OBS and OSS demand this header, which boto3 has dropped for newer checksums."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _existing(request: Any, url: str, **options: str) -> Any:
    try:
        return request(**_object(url), **options)
    except ClientError as error:
        if _status(error) == 404 and error.response["Error"].get("Code") != "NoSuchBucket":
            raise FileNotFoundError(url) from None
        raise


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _object(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _prefix(folder: str) -> str:
    return _object(f"{folder.rstrip('/')}/")["Key"]
