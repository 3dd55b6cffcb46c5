"""Makes the bucket and copies jori's examples into it, since workers can read nothing else."""

from importlib.resources import files

import boto3
from botocore.config import Config

BUCKET = "jori"

# SeaweedFS answers its health check a moment before it takes writes.
client = boto3.client("s3", config=Config(retries={"mode": "standard", "max_attempts": 10}))
if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
    client.create_bucket(Bucket=BUCKET)
package = files("jori")
for path in (package / "examples").rglob("*"):
    if path.is_file():
        client.put_object(Bucket=BUCKET, Key=path.relative_to(package).as_posix(), Body=path.read_bytes())
