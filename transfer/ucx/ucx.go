package ucx

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// Options choose the library and its devices. The zero value works.
type Options struct {
	// Library is the path of libucp, 1.19 or later. The default is $TELPHER_UCX_LIBRARY, or else
	// libucp.so.0 on the loader's path. A process can use only one.
	Library string
	// Devices are the network devices that UCX may use and listen on, such as "mlx5_0:1" or "eth0".
	// The default is "lo" for an agent that listens on loopback, and otherwise $UCX_NET_DEVICES or all.
	// UCX listens on the initiator's side too, so an agent on loopback reaches other hosts through it only if this is set.
	Devices []string
}

// New returns the transport, to be listed in an agent's options. Making the agent
// fails with transfer.ErrNoPath if the library is missing, too old or has no device.
func New(opts Options) transfer.Transport {
	opts.Devices = slices.Clone(opts.Devices)
	return transport.Plug(func(env transport.Env) (transport.Transport, error) { return open(env, opts) })
}

func open(env transport.Env, opts Options) (transport.Transport, error) {
	for _, name := range opts.Devices {
		if name == "" || strings.ContainsAny(name, ",\x00") {
			return nil, fault.Invalidf("%q is not the name of one UCX device", name)
		}
	}
	if err := ucp.Load(cmp.Or(opts.Library, os.Getenv("TELPHER_UCX_LIBRARY"))); err != nil {
		return nil, fault.Errorf(fault.ErrNoPath, "UCX: %v (TELPHER_UCX_LIBRARY names another libucp)", err)
	}
	chosen := settings(opts.Devices, env.Loopback)
	context, err := ucp.NewContext(chosen)
	if err != nil {
		devices := cmp.Or(chosen["NET_DEVICES"], os.Getenv("UCX_NET_DEVICES"), "all")
		return nil, fault.Errorf(fault.ErrNoPath, "UCX does not start on the devices %q: %v", devices, err)
	}
	return newNode(env, context), nil
}

// settings are what the transport's promises rest on, so they override the user's UCX variables.
func settings(devices []string, loopback bool) map[string]string {
	s := map[string]string{
		// With these a peer copies by itself, so the target could not shut it out.
		"TLS": "^self,sm,cuda_ipc,rocm_ipc,ze_ipc,gdr_copy",
		// The cache would keep a key valid after it is withdrawn, and pages after they are unmapped.
		"RCACHE_ENABLE": "n",
		// Rendezvous is not used here, but while it is on, an endpoint that survives its peer avoids most zero-copy lanes.
		"RNDV_THRESH": "inf",
		// A first flush then proves that the target answers.
		"RESOLVE_REMOTE_EP_ID": "on",
		// A blocking connect could not be cancelled.
		"TCP_CONN_NB": "y",
		// Gets, and all GPU memory, cross TCP one segment at a time. A peer receives this much by default.
		"TCP_TX_SEG_SIZE": "64k",
		"TCP_RX_SEG_SIZE": "64k",
		// Goroutines outnumber cores, so the holder of a spin lock may not be running.
		"USE_MT_MUTEX": "y",
	}
	switch {
	case len(devices) > 0:
		s["NET_DEVICES"] = strings.Join(devices, ",")
	case loopback:
		s["NET_DEVICES"] = "lo"
	}
	return s
}
