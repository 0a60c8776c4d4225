package main

import (
	"os"
	"strings"

	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/peers"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/etcd"
	"github.com/telpher-io/telpher/transfer/ucx"
)

// Secrets have no flag, since other users can read a command line.
const (
	peerSecretVariable   = "TELPHER_PEER_SECRET"
	etcdPasswordVariable = "TELPHER_ETCD_PASSWORD"
)

// secretIn leaves out what an editor adds to the file that a secret came from, on some hosts and not on others.
func secretIn(variable string) string {
	return strings.TrimRight(strings.TrimPrefix(os.Getenv(variable), "\uFEFF"), "\r\n")
}

type peerFlags struct {
	Etcd       []string `env:"TELPHER_ETCD" placeholder:"URL" help:"Members of an etcd cluster in which to find peers, whose chunks then hit here."`
	EtcdPrefix string   `env:"TELPHER_ETCD_PREFIX" default:"/telpher/peers/" placeholder:"PATH" help:"Folder of the group's keys in etcd. Default: ${default}."`
	EtcdUser   string   `env:"TELPHER_ETCD_USER" placeholder:"NAME" help:"User of etcd, whose password is in TELPHER_ETCD_PASSWORD."`
	EtcdCA     string   `env:"TELPHER_ETCD_CA" name:"etcd-ca" type:"existingfile" path:"file" placeholder:"FILE" help:"Authority that signed etcd's certificate. Default: the system's."`
	EtcdCert   string   `env:"TELPHER_ETCD_CERT" type:"existingfile" path:"file" placeholder:"FILE" help:"Certificate to show to etcd."`
	EtcdKey    string   `env:"TELPHER_ETCD_KEY" type:"existingfile" path:"file" placeholder:"FILE" help:"Key of that certificate."`

	Peers         []string `env:"TELPHER_PEERS" placeholder:"HOST:PORT" help:"Peers that all have one secret in TELPHER_PEER_SECRET. This host may be among them."`
	PeerListen    string   `env:"TELPHER_PEER_LISTEN" default:":7400" placeholder:"ADDR" help:"Where to listen for peers, if there are any. Default: ${default}."`
	PeerAdvertise string   `env:"TELPHER_PEER_ADVERTISE" placeholder:"HOST" help:"Host, or host and port, at which peers reach this one. Default: that of --peer-listen, or the machine's name."`
	PeerCleartext bool     `env:"TELPHER_PEER_CLEARTEXT" help:"Move chunks without TLS between peers that both say so."`
	PeerUCX       bool     `env:"TELPHER_PEER_UCX" name:"peer-ucx" help:"Move chunks through UCX, for InfiniBand or RoCE. Whoever can reach its ports is trusted."`
}

// peerBackends returns the tier of peers, if any were named.
func (f *peerFlags) peerBackends() ([]kvcache.Backend, error) {
	opts, err := f.peerOptions()
	if opts == nil {
		return nil, err
	}
	return []kvcache.Backend{peers.New(*opts)}, nil
}

func (f *peerFlags) peerOptions() (*peers.Options, error) {
	secret, password := strings.TrimSpace(secretIn(peerSecretVariable)), secretIn(etcdPasswordVariable)
	switch {
	case len(f.Etcd) == 0 && f.EtcdUser+f.EtcdCA+f.EtcdCert+f.EtcdKey != "":
		return nil, usagef("the user and certificates of etcd need --etcd")
	case len(f.Etcd) == 0 && len(f.Peers) == 0 && (f.PeerCleartext || f.PeerUCX):
		return nil, usagef("--peer-cleartext and --peer-ucx need --etcd or --peers")
	case len(f.Etcd) == 0 && len(f.Peers) == 0:
		return nil, nil
	case (f.EtcdUser == "") != (password == "") && len(f.Etcd) > 0:
		return nil, usagef("--etcd-user and %s go together, and only one is set", etcdPasswordVariable)
	case len(f.Peers) > 0 && secret == "":
		return nil, usagef("--peers needs the same long random secret in %s on every host", peerSecretVariable)
	}
	opts := peers.Options{
		Agent:  transfer.Options{Listen: f.PeerListen, Advertise: f.PeerAdvertise, Secret: secret, Cleartext: f.PeerCleartext},
		Static: f.Peers,
	}
	if f.PeerUCX {
		opts.Agent.Transports = []transfer.Transport{ucx.New(ucx.Options{})}
	}
	if len(f.Etcd) > 0 {
		config, err := f.etcdTLS()
		if err != nil {
			return nil, usageError{err}
		}
		opts.Etcd = &etcd.Options{
			Endpoints: f.Etcd, Prefix: f.EtcdPrefix, TLS: config, Username: f.EtcdUser, Password: password,
		}
	}
	return &opts, nil
}
