package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
)

const maxPEMBytes = 16 << 20

// etcdTLS returns nil if no file was given.
func (f *peerFlags) etcdTLS() (*tls.Config, error) {
	switch {
	case f.EtcdCA+f.EtcdCert+f.EtcdKey == "":
		return nil, nil
	case (f.EtcdCert == "") != (f.EtcdKey == ""):
		return nil, errors.New("--etcd-cert and --etcd-key go together")
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if f.EtcdCA != "" {
		authorities, err := readPEM(f.EtcdCA)
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(authorities) {
			return nil, fmt.Errorf("--etcd-ca: %s holds no certificate in PEM form", f.EtcdCA)
		}
	}
	if f.EtcdCert == "" {
		return config, nil
	}
	// Each connection reads the files again, so that they can be renewed without a restart.
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return readKeyPair(f.EtcdCert, f.EtcdKey) }
	_, err := config.GetClientCertificate(nil)
	return config, err
}

func readKeyPair(certPath, keyPath string) (*tls.Certificate, error) {
	cert, certErr := readPEM(certPath)
	key, keyErr := readPEM(keyPath)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("--etcd-cert %s and --etcd-key %s: %w", certPath, keyPath, err)
	}
	return &pair, nil
}

func readPEM(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(asUTF8(file), maxPEMBytes))
}
