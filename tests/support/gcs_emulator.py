"""gcp-storage-emulator on a port of loopback. It lacks create-if-absent, which is added here as GCS documents it."""

import sys
import threading
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

_upload, _one_at_a_time = objects._multipart_upload, threading.Lock()


def upload(request, response, storage):
    with _one_at_a_time:
        try:
            is_taken = bool(storage.get_file_obj(request.params["bucket_name"], request.data["meta"]["name"]))
        except NotFound:
            is_taken = False
        if is_taken and request.query.get("ifGenerationMatch") == ["0"]:
            response.status = HTTPStatus.PRECONDITION_FAILED
        else:
            _upload(request, response, storage)


if __name__ == "__main__":
    objects._multipart_upload = upload
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).run()
