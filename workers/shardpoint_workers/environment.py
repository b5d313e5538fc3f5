"""What a process on another node gets of the command's environment. It travels in a call, so Ray records none of it."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_AWS_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
_OF_TRAINING = ("TF_", "KERAS_BACKEND", "XLA_FLAGS", "LIBTPU_INIT_ARGS")
_REPLACING = ("AWS_ENDPOINT_URL", *_AWS_REGIONS, "AWS_EC2_METADATA_DISABLED", "AZURE_STORAGE_", "FSSPEC_",
              *_OF_TRAINING)  # fmt: skip
# A node knows its own network and chips best. Which chips a worker may use is for Ray to say.
_OF_DEVICES = ("NCCL_", "TPU_", "PJRT_DEVICE", "NEXT_PLUGGABLE_DEVICE_USE_C_API")
_AZURE_IDENTITY = ("AZURE_CLIENT_", "AZURE_TENANT_ID", "AZURE_AUTHORITY_HOST", "AZURE_FEDERATED_TOKEN_FILE")
_FILLING_IN = ("AWS_PROFILE", "AWS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GCSFS_",
               "GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_", "STORAGE_EMULATOR_HOST", *_AZURE_IDENTITY,
               *_OF_DEVICES)  # fmt: skip
# Terraform's variables begin with TF_ too, and often hold secrets. No setting of TensorFlow's is one.
_NOT_TENSORFLOWS = re.compile(
    r"TF_((VAR|CLI|LOG|CLOUD|HTTP|PLUGIN_CACHE|REGISTRY|WORKSPACE|ENCRYPTION|REATTACH|STATE|ACC)(_|$)"
    r"|(DATA_DIR|INPUT|IN_AUTOMATION)$|(\w+_)?(TOKEN|SECRET|PASSWORD|KEY|CREDENTIALS?)(_|$))"
)
_PATHS = ("_FILE", "_BUNDLE", "_PATH", "_APPLICATION_CREDENTIALS")  # how the name of a variable that holds one ends


def is_terraforms(name: str) -> bool:
    return bool(_NOT_TENSORFLOWS.match(name))


class Forwarded(NamedTuple):
    inherited: dict[str, str]  # from the command's environment
    given: dict[str, str]  # by job.env_vars, which always wins

    @classmethod
    def of(cls, environment: Mapping[str, str], given: Mapping[str, str]) -> "Forwarded":
        wanted = (*_AWS_KEYS, *_REPLACING, *_FILLING_IN)
        names = (name for name in environment if name.startswith(wanted) and not is_terraforms(name))
        return cls({name: environment[name] for name in names}, dict(given))

    @property
    def expires(self) -> bool:
        return "AWS_SESSION_TOKEN" in self.inherited.keys() - self.given.keys()

    def adopt(self) -> None:
        """Nothing is taken that would break a node that can reach the store by itself."""
        own, inherited = os.environ, self.inherited
        skipped = _AZURE_IDENTITY if "AZURE_CLIENT_ID" in own else ()
        if not inherited.keys().isdisjoint(_AWS_REGIONS):
            for name in _AWS_REGIONS:  # either of the node's could otherwise win over the command's other one
                own.pop(name, None)
        for name, value in inherited.items():
            is_usable = not name.startswith(("AWS_PROFILE", *skipped)) and (
                not name.endswith(_PATHS) or os.path.exists(value)
            )
            if name.startswith(_REPLACING) or (name.startswith(_FILLING_IN) and name not in own and is_usable):
                own[name] = value
        if "AWS_PROFILE" in inherited.keys() - own.keys() and inherited["AWS_PROFILE"] in _aws().available_profiles:
            own["AWS_PROFILE"] = inherited["AWS_PROFILE"]
        keys = {name: inherited[name] for name in _AWS_KEYS if name in inherited}
        if keys and not (self.expires and _aws().get_credentials()):  # a role renews itself, and a copied token cannot
            own.pop("AWS_SESSION_TOKEN", None)
            own.update(keys)
        own.update(self.given)


def _aws() -> Any:
    import botocore.session  # which a run on a disk should not wait for

    return botocore.session.Session()
