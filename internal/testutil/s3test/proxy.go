package s3test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"
)

// A Fault handles a request in the server's place. It may pass the request on to it.
type Fault func(w http.ResponseWriter, r *http.Request, server http.Handler)

// A Proxy stands between a client and the server, to watch requests or make them fail.
type Proxy struct {
	*httptest.Server
	fault atomic.Pointer[Fault]
}

// NewProxy returns a proxy that has not been started, so that a test may choose TLS.
func NewProxy(t testing.TB, f Folder) *Proxy {
	target, err := url.Parse(f.Endpoint)
	if err != nil {
		t.Fatal(err)
	}
	quiet, transport := log.New(io.Discard, "", 0), &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}
	server := httputil.NewSingleHostReverseProxy(target)
	server.ErrorLog, server.Transport = quiet, transport
	p := &Proxy{}
	p.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fault := p.fault.Load(); fault != nil {
			(*fault)(w, r, server)
		} else {
			server.ServeHTTP(w, r)
		}
	}))
	p.Config.ErrorLog = quiet
	t.Cleanup(func() {
		p.CloseClientConnections()
		p.Close()
		transport.CloseIdleConnections()
	})
	return p
}

// Inject sends all requests to fault, until remove is called.
func (p *Proxy) Inject(fault Fault) (remove func()) {
	p.fault.Store(&fault)
	return func() { p.fault.Store(nil) }
}
