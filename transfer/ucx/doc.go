// Package ucx lets a transfer agent reach its peers through UCX, and so over InfiniBand and RoCE. Both agents need
// the transport. It has run only over UCX's TCP transport, and never with an RDMA card. Without such a card the
// agent's own TCP path is the better choice: it is encrypted, and far faster for lists of small GPU pages.
//
// UCX's own traffic is neither authenticated nor encrypted, and whoever can reach its ports can read and write the
// whole process: see docs/reference/security.md.
//
// # Installing
//
// The package opens libucp at run time. It has to be 1.19 or later, which Debian 12's is not. conda-forge's build has
// the InfiniBand and CUDA modules, and for GPU memory needs only the NVIDIA driver:
//
//	micromamba create -p ~/ucx -c conda-forge ucx=1.22
//	export TELPHER_UCX_LIBRARY=~/ucx/lib/libucp.so.0
//
// # What it carries
//
// UCX carries host and pinned memory, and CUDA memory if libucp has that module. Files, OpenCL memory and atomic
// operations take TCP. So does a peer that UCX cannot reach within 5 seconds, or that already serves 256 others through it.
//
// A process's first use of a GPU's memory waits for its running kernels, at either end, because UCX then sets
// CU_CTX_SYNC_MEMOPS on the context.
//
// # Cancelling and failure
//
// UCX cannot cancel a put or a get. A cancelled request's operations get 100 ms to end. After that the connection's
// worker is destroyed, and its other requests start again on a new one. They also do if UCX loses its connection
// while the agents keep theirs, and fail with [transfer.ErrUnreachable] at the third loss.
//
// Closing a region waits for an initiator that is stopped, until that one counts as lost. It cannot write when it resumes.
//
// The process crashes inside UCX if registered memory is unmapped, or is read-only and written to. UCX would also abort
// a target whose initiator is killed. A socket filter prevents that, and where the kernel allows none, as under
// gVisor, the agent logs a warning.
//
// # UCX's variables
//
// UCX reads its UCX_ variables and files as usual, and logs to standard error unless UCX_LOG_FILE says otherwise.
// This package overrides TLS, RCACHE_ENABLE, RNDV_THRESH, RESOLVE_REMOTE_EP_ID, USE_MT_MUTEX, TCP_CONN_NB,
// TCP_TX_SEG_SIZE and TCP_RX_SEG_SIZE for its own use.
//
// Four more are fixed when libucp is first loaded, and so hold for all its users in the process. If another of them loads it
// first, set these in the environment:
//
//	UCX_MEM_EVENTS=n UCX_MEMTYPE_CACHE=n UCX_HANDLE_ERRORS=none UCX_DEBUG_SIGNO=0
package ucx
