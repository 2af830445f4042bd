package blob

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"lockstep/test/fixture"
)

// forgetAWS leaves a test no settings but an empty home, which it returns, and no way to a real metadata service.
func forgetAWS(t *testing.T) (home string) {
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	home = t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	return home
}

const bucketRegion = "eu-west-2"

// mockAWS is a bucket in bucketRegion, STS, and the credential services of a container and of an instance.
// Each service gives out keys that are named after it and numbered, and that have already expired.
type mockAWS struct {
	issued   atomic.Int64
	signedBy atomic.Value // the access key of the last request to the bucket
}

func (m *mockAWS) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	expiry := time.Now().Add(-time.Minute).UTC().Format(time.RFC3339)
	key := func(service string) string { return fmt.Sprint(service, m.issued.Add(1)) }
	giveJSON := func(service string) {
		fmt.Fprintf(w, `{"Code":"Success","AccessKeyId":%q,"SecretAccessKey":"s","Token":"t","Expiration":%q}`, key(service), expiry)
	}
	giveXML := func(service string) {
		fmt.Fprintf(w, `<%[1]sResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><%[1]sResult><Credentials><AccessKeyId>%s</AccessKeyId>
			<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>%s</Expiration></Credentials></%[1]sResult></%[1]sResponse>`,
			r.FormValue("Action"), key(service), expiry)
	}
	_, scope, _ := strings.Cut(r.Header.Get("Authorization"), "Credential=")
	signer, _, _ := strings.Cut(scope, "/")
	const roles = "/latest/meta-data/iam/security-credentials/"
	switch path, session := r.URL.Path, r.Header.Get("X-Aws-Ec2-Metadata-Token"); {
	case path == "/latest/api/token":
		fmt.Fprint(w, "session")
	case path == roles && session == "session":
		fmt.Fprint(w, "role")
	case path == roles+"role" && session == "session":
		giveJSON("instance")
	case path == "/container" && r.Header.Get("Authorization") == "the token":
		giveJSON("container")
	case path == "/" && r.FormValue("WebIdentityToken") == "the token" && r.FormValue("RoleArn") == "arn:web":
		giveXML("web")
	case path == "/" && signer == "source" && r.FormValue("RoleArn") == "arn:assumed":
		giveXML("assumed")
	case !strings.HasPrefix(path, "/bucket/"):
		w.WriteHeader(http.StatusForbidden)
	case !strings.Contains(scope, "/"+bucketRegion+"/"):
		w.Header().Set("X-Amz-Bucket-Region", bucketRegion)
		w.WriteHeader(http.StatusMovedPermanently)
		fmt.Fprint(w, `<Error><Code>PermanentRedirect</Code><Message>Use the specified endpoint.</Message></Error>`)
	default:
		m.signedBy.Store(signer)
		fmt.Fprint(w, `<ListBucketResult></ListBucketResult>`)
	}
}

// useMock points every address that AWS's variables can name at a server, in a region that is not the bucket's.
func useMock(t *testing.T, server *httptest.Server) (home string) {
	t.Cleanup(server.Close)
	home = forgetAWS(t)
	t.Setenv("AWS_ENDPOINT_URL", server.URL)
	t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.URL+"/")
	t.Setenv("AWS_REGION", "us-east-1")
	return home
}

func TestRolesAreTakenAndRenewed(t *testing.T) {
	// In the values, HOME and URL stand for the test's.
	for name, c := range map[string]struct{ variables, key string }{
		"instance":       {"AWS_EC2_METADATA_DISABLED=", "instance"},
		"container":      {"AWS_CONTAINER_CREDENTIALS_FULL_URI=URL/container AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=HOME/token", "container"},
		"web identity":   {"AWS_WEB_IDENTITY_TOKEN_FILE=HOME/token AWS_ROLE_ARN=arn:web AWS_EC2_METADATA_DISABLED=", "web"},
		"web in profile": {"AWS_PROFILE=web", "web"},
		"source profile": {"AWS_PROFILE=assumed", "assumed"},
	} {
		t.Run(name, func(t *testing.T) {
			aws := new(mockAWS)
			server := httptest.NewServer(aws)
			home := useMock(t, server)
			t.Setenv("AWS_CONFIG_FILE", home+"/config")
			fixture.Must(t, os.WriteFile(home+"/token", []byte("the token"), 0o600))
			fixture.Must(t, os.WriteFile(home+"/config", []byte("[profile web]\nrole_arn = arn:web\nweb_identity_token_file = "+home+"/token\n"+
				"[profile assumed]\nrole_arn = arn:assumed\nsource_profile = keys\n[profile keys]\naws_access_key_id = source\naws_secret_access_key = s\n"), 0o600))
			for pair := range strings.FieldsSeq(c.variables) {
				variable, value, _ := strings.Cut(pair, "=")
				t.Setenv(variable, strings.NewReplacer("HOME", home, "URL", server.URL).Replace(value))
			}
			s, err := Open(t.Context(), "s3://bucket/p")
			fixture.Must(t, err)
			first := aws.signedBy.Load().(string)
			put(t, s, "a", []byte("x"), 1)
			if second := aws.signedBy.Load().(string); !strings.HasPrefix(first, c.key) || !strings.HasPrefix(second, c.key) || first == second {
				t.Errorf("the requests were signed by %s and %s", first, second)
			}
		})
	}
}

func TestARefusedRoleIsNamedWithoutItsToken(t *testing.T) {
	home := useMock(t, httptest.NewServer(new(mockAWS)))
	fixture.Must(t, os.WriteFile(home+"/token", []byte("hunter2"), 0o600))
	t.Setenv("AWS_WEB_IDENTITY_TOKEN_FILE", home+"/token")
	if _, err := Open(t.Context(), "s3://bucket/p"); err == nil || !strings.Contains(err.Error(), "web identity in "+home) || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got %v", err)
	}
}

func TestCABundle(t *testing.T) {
	defer func(usual int) { minio.MaxRetry = usual }(minio.MaxRetry)
	minio.MaxRetry = 1 // else the client takes seconds to give up on a certificate
	server := httptest.NewTLSServer(new(mockAWS))
	bundle := filepath.Join(useMock(t, server), "ca.pem")
	t.Setenv("AWS_ACCESS_KEY_ID", "id")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	if _, err := Open(t.Context(), "s3://bucket/p"); err == nil || !strings.Contains(err.Error(), "certificate") {
		t.Errorf("a certificate that nobody vouches for gave %v", err)
	}
	t.Setenv("AWS_CA_BUNDLE", bundle)
	if _, err := Open(t.Context(), "s3://bucket/p"); err == nil || !strings.Contains(err.Error(), "AWS_CA_BUNDLE") {
		t.Errorf("a missing bundle gave %v", err)
	}
	fixture.Must(t, os.WriteFile(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	_, err := Open(t.Context(), "s3://bucket/p")
	fixture.Must(t, err)
}
