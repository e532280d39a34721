//! Whole logs, for the tests that take them apart.

pub const LABEL_ASSERT: &str = r#"epoch 1 step 40 loss 1.93
/build/aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.
/build/aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], thread: [17,0,0] Assertion `t >= 0 && t < n_classes` failed.
Traceback (most recent call last):
  File "/home/ada/birds/train.py", line 71, in <module>
    main()
  File "/home/ada/birds/train.py", line 58, in main
    loss.backward()
  File "/home/ada/venv/lib/python3.12/site-packages/torch/_tensor.py", line 581, in backward
    torch.autograd.backward(
RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb)`
terminate called after throwing an instance of 'c10::Error'
  what():  CUDA error: device-side assert triggered
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"#;

pub const ILLEGAL_ACCESS: &str = r#"Traceback (most recent call last):
  File "/srv/my models/serve.py", line 19, in answer
    return logits.cpu()
           ^^^^^^^^^^^^
torch.AcceleratorError: CUDA error: an illegal memory access was encountered
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"#;

pub const WORKER: &str = r#"Traceback (most recent call last):
  File "fit.py", line 30, in <module>
    for batch in loader:
  File "/usr/lib/python3/dist-packages/torch/_utils.py", line 706, in reraise
    raise exception
RuntimeError: Caught RuntimeError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "/usr/lib/python3/dist-packages/torch/utils/data/_utils/worker.py", line 309, in _worker_loop
    data = fetcher.fetch(index)
  File "/home/ada/features.py", line 12, in __getitem__
    return self.rows[i].mean(dim=0)
RuntimeError: CUDA error: initialization error
"#;

pub const MISMATCH: &str = r#"Traceback (most recent call last):
  File "C:\Users\ada\net.py", line 8, in forward
    return x + self.offset
RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:1 and cuda:0!
"#;

pub const QUOTED_ONLY: &str = r#"Traceback (most recent call last):
  File "/home/ada/search.py", line 44, in probe
    if "CUDA out of memory" in error.text:
AttributeError: 'ValueError' object has no attribute 'text'
"#;

pub const OLD_RELEASE: &str = r#"THCudaCheck FAIL file=/build/THC/THCGeneral.cpp line=51 error=38 : no CUDA-capable device is detected
Traceback (most recent call last):
  File "demo.py", line 5, in <module>
    net.cuda()
RuntimeError: cuda runtime error (38) : no CUDA-capable device is detected at /build/THC/THCGeneral.cpp:51
"#;

pub const DMESG: &str = "[ 911.20] NVRM: Xid (PCI:0000:41:00): 31, pid=77, name=python, MMU Fault: ENGINE GRAPHICS
[ 911.43] NVRM: Xid (PCI:0000:41:00): 48, pid=77, name=python, An uncorrectable double bit error (DBE) has been detected
";

/// IPython quotes the lines around each frame, and PyTorch's hold other errors' messages.
pub const NOTEBOOK_CONTEXT: &str = r#"RuntimeError          Traceback (most recent call last)
<ipython-input-2-9f8e7d> in <module>
----> 1 net.to("cuda")

/opt/conda/lib/python3.9/site-packages/torch/cuda/__init__.py in _lazy_init()
    205             raise RuntimeError(
    206                 "Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
    207                 "multiprocessing, you must use the 'spawn' start method")
    208         if not hasattr(torch._C, '_cuda_getDeviceCount'):
    209             raise AssertionError("Torch not compiled with CUDA enabled")
--> 214         torch._C._cuda_init()

RuntimeError: No CUDA GPUs are available
"#;

pub const CUDNN_WARNING: &str = "/env/site-packages/torch/nn/modules/conv.py:456: UserWarning: Plan failed with a cudnnException: CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: cudnnFinalize Descriptor Failed cudnn_status: CUDNN_STATUS_NOT_SUPPORTED (Triggered internally at Conv_v8.cpp:919.)
  return F.conv2d(input, weight, bias, self.stride,
epoch 1 done
";

pub const PYTEST: &str = "    def test_x():
        # gave CUDA error: an illegal memory access was encountered
>       assert f() == 2
E       assert 1 == 2
";

pub const RICH: &str = "╭───── Traceback (most recent call last) ──╮
│ /home/ada/run.py:6 in <module>           │
│                                          │
│ ❱ 6 │   print(logits)                    │
╰──────────────────────────────────────────╯
RuntimeError: CUDA error: device-side assert triggered
";

pub const ALL: [&str; 9] = [
    CUDNN_WARNING,
    NOTEBOOK_CONTEXT,
    LABEL_ASSERT,
    ILLEGAL_ACCESS,
    WORKER,
    MISMATCH,
    QUOTED_ONLY,
    OLD_RELEASE,
    DMESG,
];
