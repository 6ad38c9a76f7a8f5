"""Small graphs, and what TensorRT does with each.

A verdict has a letter for each of TARGETS: R is refused, M misread, L past a limit, ? wrong for some
data, and a dot is fine. A small letter means that `prepare` removes it, and ! is such a risk.
"""

import onnx.parser

TARGETS = ("tensorrt:8.5", "tensorrt:8.6", "tensorrt:10.3", "tensorrt:11.2", "tensorrt:rtx")
X, IMAGE = "float[3,4] x", "float[1,1,5,5] x"
RNN = "float[2,2,3] x, float[1,4,3] w, float[1,4,1] r"
QKV = "float[1,2,4,64] q, float[1,2,4,64] k, float[1,2,4,64] v"
IF = "{ y = If(c) <then_branch = t () => (float[] a) { a = Relu(x) }, else_branch = e () => (float[] b) { b = %s }> }"
LOOP = "<int64 n = {9}, int64 two = {2}, bool yes = {1}> { last, y = Loop(n, yes, x) <body = b (int64 i, bool go, float[3,4] s) => (bool on, float[3,4] t, float[3,4] u) { on = Less(i, two) t = Neg(s) u = Abs(s) }> }"
QDQ = (
    "<float s = {0.01}, %s z = {%d}> { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
)

# The verdict, the opset, the inputs, and the rest of the graph. Its output is y.
CASES = {
    "Relu": (".....", 20, X, "{ y = Relu(x) }"),
    "Det": ("RRRRR", 20, "float[3,3] x", "{ y = Det(x) }"),
    "DFT": ("RRR.R", 20, "float[1,8,1] x", "{ y = DFT(x) }"),
    "Gelu": ("rr...", 20, X, "{ y = Gelu(x) }"),
    "Hardmax": ("RR...", 20, X, "{ y = Hardmax(x) }"),
    "HannWindow": ("RRR..", 20, "float[8] x", "<int64 n = {8}> { w = HannWindow(n) y = Mul(x, w) }"),
    "NonZero": ("....R", 20, X, "{ n = NonZero(x) y = Cast <to = 1> (n) }"),
    "LayerNormalization": ("r....", 17, X, "<float[4] s = {1, 2, 3, 4}> { y = LayerNormalization(x, s, s) }"),
    "int16": ("RRRRR", 20, "int16[3] x", "{ a = Add(x, x) y = Cast <to = 1> (a) }"),
    "bf16": ("RR...", 20, X, "{ a = Cast <to = 16> (x) y = Cast <to = 1> (a) }"),
    "float64": ("?????", 20, X, "{ a = Cast <to = 11> (x) b = Sin(a) y = Cast <to = 1> (b) }"),
    "uint8 inside": ("RRRRR", 20, X, "{ a = Cast <to = 2> (x) y = Cast <to = 1> (a) }"),
    "uint8 transposed": ("RRRRR", 20, "uint8[2,3] x", "{ a = Transpose(x) y = Cast <to = 1> (a) }"),
    "uint8 cast": (".....", 20, "uint8[2,3] x", "{ y = Cast <to = 1> (x) }"),
    # Attributes
    "dilated pool": ("RRRRR", 20, IMAGE, "{ y = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x) }"),
    "training BatchNorm": ("RRRRR", 20, IMAGE, "<float[1] s = {1}> { y, m, v = BatchNormalization <training_mode = 1> (x, s, s, s, s) }"),
    "training Dropout": ("RRRRR", 20, X, "<float p = {0.5}, bool t = {1}> { y = Dropout(x, p, t) }"),
    "string Constant": ("RRRRR", 20, X, '{ s = Constant <value_string = "a"> () y = Relu(x) }'),
    "Einsum of integers": ("RRRRR", 20, "int32[3] x", '{ a = Einsum <equation = "i,j->ij"> (x, x) y = Cast <to = 1> (a) }'),
    "huge window": ("LLLLL", 20, "float[1,1,400,250] x", "{ y = AveragePool <kernel_shape = [400, 250]> (x) }"),
    "large window": (".....", 20, "float[1,1,369,271] x", "{ y = AveragePool <kernel_shape = [369, 271]> (x) }"),
    "dynamic filters": ("RRRRR", 20, f"{IMAGE}, float[N,1,3,3] w", "{ y = Conv(x, w) }"),
    "Loop that appends": ("RRRRR", 20, "float[2] x", "<int64 n = {3}, bool yes = {1}> { y = Loop(n, yes, x) <body = b (int64 i, bool go, float[?] s) => (bool on, float[?] t) { on = Identity(go) t = Concat <axis = 0> (s, x) }> }"),
    "Einsum capitals": ("RRRRR", 20, X, '{ y = Einsum <equation = "AB,CB->AC"> (x, x) }'),
    "Einsum ellipsis": ("RR...", 20, X, '{ y = Einsum <equation = "...b,...b->..."> (x, x) }'),
    "Einsum of three": ("RR...", 20, X, '{ y = Einsum <equation = "ab,cb,cd->ad"> (x, x, x) }'),
    "Einsum diagonal": ("RR...", 20, "float[3,3] x", '{ y = Einsum <equation = "aa->a"> (x) }'),
    "Einsum broadcast": ("R....", 20, f"{X}, float[1,4] w", '{ y = Einsum <equation = "ab,ab->a"> (x, w) }'),
    "RNN activations": ("RRRRR", 20, "float[2,2,3] x, float[2,1,3] w, float[2,1,1] r", '{ y = RNN <hidden_size = 1, direction = "bidirectional", activations = ["Tanh", "Relu"]> (x, w, r) }'),
    "LSTM input_forget": ("RRRRR", 20, RNN, "{ y = LSTM <hidden_size = 1, input_forget = 1> (x, w, r) }"),
    "LpPool p": ("RRRRR", 17, IMAGE, "{ y = LpPool <kernel_shape = [2, 2], p = 3> (x) }"),
    "Mod of floats": ("RRRRR", 20, X, "{ y = Mod(x, x) }"),
    "Pad wrap": ("RR...", 20, X, '<int64[4] p = {0, 1, 0, 1}> { y = Pad <mode = "wrap"> (x, p) }'),
    "Resize symmetric": ("RRRRR", 20, IMAGE, '<float[4] s = {1, 1, 2, 2}> { y = Resize <coordinate_transformation_mode = "half_pixel_symmetric"> (x, , s) }'),
    "Resize antialias": ("MMRRR", 20, IMAGE, '<int64[4] s = {1, 1, 2, 2}> { y = Resize <mode = "linear", antialias = 1> (x, , , s) }'),
    "Resize aspect": ("MMRRR", 20, "float[4,6] x", '<int64[2] s = {2, 6}> { y = Resize <keep_aspect_ratio_policy = "not_larger"> (x, , , s) }'),
    "Resize axes": ("MM...", 20, "float[4,6] x", "<int64[2] s = {2, 3}> { y = Resize <axes = [1, 0]> (x, , , s) }"),
    "scatter max": ("MM..R", 20, "float[4] x, float[3] u", '<int64[3] i = {1, 1, 2}> { y = ScatterElements <reduction = "max"> (x, i, u) }'),
    "ScatterND add": ("MMRRR", 20, "float[4] x, float[2] u", '<int64[2,1] i = {1, 2}> { y = ScatterND <reduction = "add"> (x, i, u) }'),
    "ScatterND none": ("..r..", 20, "float[4] x, float[2] u", '<int64[2,1] i = {1, 2}> { y = ScatterND <reduction = "none"> (x, i, u) }'),
    # Operands
    "fed axes": ("RRRRR", 13, f"{X}, int64[1] a", "{ y = ReduceSum(x, a) }"),
    "fed axes of a mean": ("MMRRR", 18, f"{X}, int64[1] a", "{ y = ReduceMean(x, a) }"),
    "fed InstanceNorm": ("rr...", 20, f"{IMAGE}, float[1] s", "{ y = InstanceNormalization(x, s, s) }"),
    "fed CumSum axis": ("RRR..", 20, f"{X}, int64 a", "{ y = CumSum(x, a) }"),
    "Pad axes": ("RR...", 20, X, "<int64[2] p = {1, 1}, int64[1] a = {1}> { y = Pad(x, p, , a) }"),
    "fed Pad axes": ("RRR..", 20, f"{X}, int64[1] a", "<int64[2] p = {1, 1}> { y = Pad(x, p, , a) }"),
    "fed Slice axes": ("RR...", 20, f"{X}, int64[1] a", "<int64[1] b = {0}, int64[1] e = {1}> { y = Slice(x, b, e, a) }"),
    "Slice without axes": ("rrRRR", 20, X, "<int64[1] b = {0}, int64[1] e = {1}> { y = Slice(x, b, e) }"),
    "fed Unsqueeze axes": ("RRRRR", 20, f"{X}, int64[1] a", "{ y = Unsqueeze(x, a) }"),
    "Squeeze of all": ("RRRR.", 20, "float[1,N] x", "{ y = Squeeze(x) }"),
    "fed depth": ("..RR.", 20, "int64[3] x, int64 d", "<float[2] v = {0, 1}> { y = OneHot(x, d, v) }"),
    "fed window": ("RRRRR", 20, "float[1,32,1] x, float[4] w", "<int64 k = {4}> { y = STFT(x, k, w) }"),
    "STFT": ("RRR..", 20, "float[1,32,1] x", "<int64 k = {4}> { y = STFT(x, k, , k) }"),
    "complex STFT": ("RRRRR", 20, "float[1,32,2] x", "<int64 k = {4}> { y = STFT <onesided = 0> (x, k, , k) }"),
    "fed scales": ("RRRRR", 20, f"{IMAGE}, float[4] s", "{ y = Resize(x, , s) }"),
    "shape from floats": ("RRRRR", 20, f"{X}, float[2] s", "{ t = Cast <to = 7> (s) y = Reshape(x, t) }"),
    "LayerNorm's mean": ("RRRRR", 17, X, "<float[4] s = {1, 2, 3, 4}> { n, y = LayerNormalization(x, s) }"),
    "MaxPool indices": ("RRRRR", 20, IMAGE, "{ p, i = MaxPool <kernel_shape = [2, 2]> (x) y = Cast <to = 1> (i) }"),
    # Shapes
    "ArgMax of a vector": ("rrrrr", 20, "float[8] x", "{ i = ArgMax(x) y = Cast <to = 1> (i) }"),
    "4-D Conv": ("RRRRR", 20, "float[1,1,2,2,2,2] x", "<float[1,1,1,1,1,1] w = {1}> { y = Conv(x, w) }"),
    "dynamic EyeLike": ("RRRRR", 20, "float[N,N] x", "{ y = EyeLike(x) }"),
    "vector MatMul": ("RRRRR", 20, "float[4] x, float[2,4,3] w", "{ y = MatMul(x, w) }"),
    "5-D GridSample": ("RRR..", 20, "float[1,1,2,2,2] x, float[1,2,2,2,3] g", "{ y = GridSample(x, g) }"),
    "3-D GridSample": ("RRRRR", 20, "float[1,1,2] x, float[1,2,1] g", "{ y = GridSample(x, g) }"),
    "If of two ranks": ("RRRRR", 20, f"{X}, bool c", IF % "ReduceSum <keepdims = 0> (x)"),
    "Det in a branch": ("RRRRR", 20, "float[3,3] x, bool c", IF % "Det(x)"),
    "linear on four axes": ("RRRRR", 20, "float[2,2,2,2] x", '<int64[4] s = {4, 4, 4, 4}> { y = Resize <mode = "linear"> (x, , , s) }'),
    "cubic on three axes": ("RRRRR", 20, "float[1,2,2,2] x", '<float[4] s = {1, 2, 2, 2}> { y = Resize <mode = "cubic"> (x, , s) }'),
    "many indices": ("RRRRR", 20, "float[2] x, float[3] u", "<int64[3] i = {0, 1, 1}> { y = ScatterElements(x, i, u) }"),
    "Attention": ("RRR.R", 23, QKV, "{ y = Attention(q, k, v) }"),
    "fp16 Attention": ("RRR..", 23, QKV.replace("float", "float16"), "{ a = Attention(q, k, v) y = Cast <to = 1> (a) }"),
    "Attention softcap": ("RRRRR", 23, QKV, "{ y = Attention <softcap = 2.0> (q, k, v) }"),
    "Attention causal mask": ("RRRRR", 23, f"{QKV}, float[4,4] m", "{ y = Attention <is_causal = 1> (q, k, v, m) }"),
    # Types
    "MatMul of integers": ("RRRRR", 20, "int32[2,2] x", "{ m = MatMul(x, x) y = Cast <to = 1> (m) }"),
    "Pow of integers": ("RRR..", 20, "int32[2,2] x", "{ m = Pow(x, x) y = Cast <to = 1> (m) }"),
    "integer exponent": ("RRR..", 20, X, "<int64 e = {2}> { y = Pow(x, e) }"),
    "Relu of integers": ("RRRRR", 20, "int32[2,2] x", "{ m = Relu(x) y = Cast <to = 1> (m) }"),
    "TopK of integers": ("R?...", 20, "int32[2,4] x", "<int64[1] k = {2}> { m, i = TopK(x, k) y = Cast <to = 1> (m) }"),
    "any": ("RRRRR", 20, "bool[2,2] x", "{ m = ReduceMax(x) y = Cast <to = 1> (m) }"),
    "int8 QDQ": (".....", 13, IMAGE, QDQ % ("int8", 0)),
    "asymmetric QDQ": ("RRRRR", 13, IMAGE, QDQ % ("int8", 3)),
    "uint8 QDQ": ("MMMMM", 13, IMAGE, QDQ % ("uint8", 0)),
    "fed int32": ("RRRRR", 13, "int32[2] x", "<float s = {0.5}, int32 z = {0}> { y = DequantizeLinear(x, s, z) }"),
    "int32 bias": ("rrrrr", 13, "float[2] x", "<int32[2] b = {4, 5}, float s = {0.5}> { d = DequantizeLinear(b, s) y = Add(x, d) }"),
    # Misread
    "GridSample linear": ("mmm..", 20, f"{IMAGE}, float[1,3,3,2] g", '{ y = GridSample <mode = "linear"> (x, g) }'),
    "RoiAlign": ("mmmmR", 20, IMAGE, "<float[1,4] r = {0, 0, 4, 4}, int64[1] i = {0}> { y = RoiAlign(x, r, i) }"),
    "Trilu": ("mmmmm", 20, X, "{ y = Trilu(x) }"),
    "Trilu upper": ("!!??.", 20, X, "{ y = Trilu <upper = 1> (x) }"),
    "LSTM layout": ("MMMMM", 20, RNN, "{ y = LSTM <hidden_size = 1, layout = 1> (x, w, r) }"),
    "Loop that ends early": ("MMMMM", 20, X, LOOP),
    "GroupNorm of one group": ("rmM..", 21, "float[1,4,3,2] x", "<float[4] s = {1, 2, 3, 4}> { y = GroupNormalization <num_groups = 1> (x, s, s) }"),
    "GroupNorm 21": ("rrM..", 21, "float[1,4,3,2] x", "<float[4] s = {1, 2, 3, 4}> { y = GroupNormalization <num_groups = 2> (x, s, s) }"),
    "ceil_mode": ("mmMMM", 20, IMAGE, "{ y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x) }"),
    "harmless ceil_mode": (".....", 20, "float[1,1,N,N] x", "{ y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x) }"),
    "ReduceMean 18": ("mm...", 18, X, "<int64[1] a = {1}> { y = ReduceMean(x, a) }"),
    "ReduceSum 18": (".....", 18, X, "<int64[1] a = {1}> { y = ReduceSum(x, a) }"),
    "no reduction": ("mm...", 18, X, "{ y = ReduceMax <noop_with_empty_axes = 1> (x) }"),
    "no norm": ("MM...", 18, X, "{ y = ReduceL1 <noop_with_empty_axes = 1> (x) }"),
    "Shape start": ("mm...", 20, X, "{ s = Shape <start = 1> (x) y = Cast <to = 1> (s) }"),
    "uneven Split": ("mm...", 20, X, "{ y, b = Split <num_outputs = 2> (x) }"),
    "even Split": (".....", 20, X, "{ y, b = Split <axis = 1, num_outputs = 2> (x) }"),
    "LogSoftmax": ("!!???", 20, X, "{ y = LogSoftmax(x) }"),
    "rounded scale": ("?????", 20, IMAGE, "<float[4] s = {1, 1, 1.5, 1.5}> { y = Resize(x, , s) }"),
    "exact scale": (".....", 20, "float[1,1,4,4] x", "<float[4] s = {1, 1, 1.5, 1.5}> { y = Resize(x, , s) }"),
    # Limits
    "TopK 3840": (".....", 20, "float[1,4000] x", "<int64[1] k = {3840}> { y, i = TopK(x, k) }"),
    "TopK 3841": ("LLLLL", 20, "float[1,4000] x", "<int64[1] k = {3841}> { y, i = TopK(x, k) }"),
    "sort": ("RLLLL", 20, "float[4000] x", "{ k = Shape(x) y, i = TopK(x, k) }"),
    "dynamic sort": ("R????", 20, "float[N] x", "{ k = Shape(x) y, i = TopK(x, k) }"),
    "NMS 5000": ("....R", 20, "float[1,2500,4] b, float[1,2,2500] s", "<int64[1] n = {3}, float[1] t = {0.5}> { k = NonMaxSuppression(b, s, n, t, t) y = Cast <to = 1> (k) }"),
    "NMS 5002": ("LLLLR", 20, "float[1,2501,4] b, float[1,2,2501] s", "<int64[1] n = {3}, float[1] t = {0.5}> { k = NonMaxSuppression(b, s, n, t, t) y = Cast <to = 1> (k) }"),
    "nine axes": ("LLLLL", 20, "float[2] x", "<int64[9] s = {1, 1, 1, 1, 1, 1, 1, 1, 2}> { y = Reshape(x, s) }"),
    "large int64": ("LL...", 20, "int64[2] x", "<int64 n = {5000000000}> { a = Add(x, n) y = Cast <to = 1> (a) }"),
}  # fmt: skip


def proto_of(name):
    _, opset, inputs, rest = CASES[name]
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {rest}")


def verdict_of(name, target):
    return CASES[name][0][TARGETS.index(target)]
