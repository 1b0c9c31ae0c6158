import json

from wandb.proto import wandb_internal_pb2


def read_offline_run(folder):
    """The run records, history rows and artifacts of a real offline W&B run, from its log of protobuf records."""
    (path,) = folder.glob("*.wandb")
    data, position, pending, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, each piece with a 7-byte header
        if -position % 32768 in range(1, 7):
            position += -position % 32768
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or last
            records.append(wandb_internal_pb2.Record.FromString(pending))
            pending = b""
    (run,) = [record.run for record in records if record.HasField("run")]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return run, history, [record.artifact for record in records if record.HasField("artifact")]
