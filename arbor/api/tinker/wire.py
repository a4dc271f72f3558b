"""The parts of the Tinker SDK's protobuf messages that Arbor uses. Arrays are raw little-endian bytes."""

from proto import BOOL, BYTES, DOUBLE, INT32, INT64, STRING, UINT32, Field, MapField, Message, RepeatedField

MEDIA_TYPE = "application/x-protobuf"
FLOAT32 = 1
NUMPY_TYPES = {FLOAT32: "<f4", 2: "<i8", 3: "<i4"}


class EncodedText(Message):
    tokens = Field(BYTES, number=1)


class Chunk(Message):
    encoded_text = Field(EncodedText, number=1)


class SparseRows(Message):
    values = Field(BYTES, number=1)
    crow_indices = Field(BYTES, number=2)
    col_indices = Field(BYTES, number=3)


class Tensor(Message):
    dense = Field(BYTES, number=1)
    sparse_csr = Field(SparseRows, number=2)
    dtype = Field(INT32, number=3)
    shape = RepeatedField(INT64, number=4)


class Datum(Message):
    model_input = RepeatedField(Chunk, number=1)
    loss_fn_inputs = MapField(STRING, Tensor, number=2)


class LossConfigValue(Message):
    number = Field(DOUBLE, number=1, optional=True)


class ForwardBackwardRequest(Message):
    model_id = Field(STRING, number=1)
    seq_id = Field(INT32, number=2)
    data = RepeatedField(Datum, number=3)
    loss_fn = Field(STRING, number=4)
    loss_fn_config = MapField(STRING, DOUBLE, number=5)
    forward_only = Field(BOOL, number=6)
    loss_fn_config_v2 = MapField(STRING, LossConfigValue, number=7)


class BatchedTensor(Message):
    data = Field(BYTES, number=1)
    # Where each datum's bytes begin in `data`, and finally where the last datum ends.
    offsets = Field(BYTES, number=2)
    dtype = Field(INT32, number=3)
    trailing_shape = RepeatedField(INT64, number=4)


class ArrayRecord(Message):
    fields = MapField(STRING, BatchedTensor, number=2)
    num_datums = Field(INT64, number=3)


class ForwardBackwardOutput(Message):
    loss_fn_output_type = Field(STRING, number=1)
    loss_fn_outputs = RepeatedField(ArrayRecord, number=2)
    metrics = MapField(STRING, DOUBLE, number=3)


class Topk(Message):
    token_ids = Field(BYTES, number=1)
    logprobs = Field(BYTES, number=2)
    k = Field(UINT32, number=3)
    length = Field(UINT32, number=4)


class SampledSequence(Message):
    # Why sampling ended: 0 for a stop token or string, 1 for the length limit.
    stop_reason = Field(INT32, number=1)
    tokens = Field(BYTES, number=2)
    logprobs = Field(BYTES, number=3)
    topk_sampled_logprobs = Field(Topk, number=4)


class SampleResponse(Message):
    sequences = RepeatedField(SampledSequence, number=1)
    prompt_logprobs = Field(BYTES, number=2)
    topk_prompt_logprobs = Field(Topk, number=3)
    prompt_cache_hit_tokens = Field(INT32, number=4)
