package etcdtest

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"
)

// certify makes one certificate that serves as the authority's, the server's and the client's.
func (s *Server) certify(host string) {
	public, private, err := ed25519.GenerateKey(nil)
	s.must(err)
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"etcdtest"}}, IPAddresses: []net.IP{net.ParseIP(host)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	s.must(err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	s.must(err)
	s.CertFile, s.KeyFile = filepath.Join(s.dir, "cert.pem"), filepath.Join(s.dir, "key.pem")
	s.must(os.WriteFile(s.CertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o600))
	s.must(os.WriteFile(s.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	pair, err := tls.LoadX509KeyPair(s.CertFile, s.KeyFile)
	s.must(err)
	s.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool()}
	s.TLS.RootCAs.AddCert(pair.Leaf)
}
