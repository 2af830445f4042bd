package auth

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"os"
	"testing"

	"lockstep/test/fixture"
)

func TestRenewedCertificateIsServed(t *testing.T) {
	var log journal
	o, _ := operatorCertificate(t)
	o.Log = log.logger()
	l := serveVerdicts(t, o)
	served := func() string {
		conn, err := tls.Dial("tcp", l.Addr().String(), &tls.Config{InsecureSkipVerify: true})
		fixture.Must(t, err)
		defer conn.Close()
		return string(conn.ConnectionState().PeerCertificates[0].Raw)
	}
	old := served()
	renewed, err := NewKey([]byte("any"), "renewed").certificate()
	fixture.Must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(renewed.PrivateKey)
	fixture.Must(t, err)

	fixture.Must(t, os.WriteFile(o.CertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: renewed.Certificate[0]}), 0o600))
	if served() != old || log.count("cannot load the renewed") != 1 {
		t.Error("with only one file renewed, want the old certificate and a warning")
	}
	fixture.Must(t, os.WriteFile(o.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	if served() != string(renewed.Certificate[0]) {
		t.Error("the renewed certificate is not served")
	}
	fixture.Must(t, os.Remove(o.KeyFile))
	if served() != string(renewed.Certificate[0]) {
		t.Error("the certificate went with its file")
	}
}
