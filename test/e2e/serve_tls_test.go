package e2e

import (
	"net/http"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

func TestServeWithTLS(t *testing.T) {
	cert, key, trusting := fixture.Certificate(t)
	s := startServer(t, "--tls-cert", cert, "--tls-key", key, "--model", fixture.Dir(tiny), "--lease-timeout=1h")
	s.url = strings.Replace(s.url, "http://", "https://", 1)
	if status, answer := s.try("GET /healthz", ""); status != 0 || !strings.Contains(answer, "certificate") {
		t.Errorf("a client that does not trust the certificate got %d %s", status, answer)
	}
	s.transport = trusting.Transport
	s.ready().expectSameStream()
	if status := s.output(0, "status"); !strings.Contains(status, "local-") { // our own commands need no certificate
		t.Errorf("the status has no local worker:\n%s", status)
	}
	s.key = "wrong"
	if status, answer := s.try("GET /v1/models", ""); status != http.StatusUnauthorized {
		t.Errorf("a wrong key got %d %s", status, answer)
	}

	serve := []string{"serve", "--listen=127.0.0.1:0", "--state", t.TempDir(), "--tls-cert", cert}
	start(t, serverEnv, serve...).expect(2, "go together")
	start(t, serverEnv, append(serve, "--tls-key", cert)...).expect(2, "--tls-key "+cert)
}
