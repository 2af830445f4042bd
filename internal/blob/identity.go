package blob

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	// metadataTimeout is short since, away from AWS, nothing answers at the address of its metadata service.
	metadataTimeout = 2 * time.Second
	stsTimeout      = 30 * time.Second
)

const keysHint = "S3 needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or both keys under [%s] in ~/.aws/credentials, or a role"

// findIdentity sets the keys or the role, from the first place that has any. A place
// that cannot be used is an error, since the next would be someone else's identity.
func (s *S3) findIdentity(p profile) error {
	variable := func(key string) string { return os.Getenv(strings.ToUpper(key)) }
	switch {
	case variable("aws_access_key_id")+variable("aws_secret_access_key") != "":
		return s.setKeys(variable, p)
	case os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE") != "":
		return s.setWebIdentity(os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE"), os.Getenv("AWS_ROLE_ARN"), os.Getenv("AWS_ROLE_SESSION_NAME"))
	case p.get("web_identity_token_file") != "":
		return s.setWebIdentity(p.get("web_identity_token_file"), p.get("role_arn"), p.get("role_session_name"))
	case p.get("role_arn") != "" && p.get("source_profile") != "":
		return s.setAssumedRole(p)
	case p.get("aws_access_key_id")+p.get("aws_secret_access_key") != "":
		return s.setKeys(p.get, p)
	}
	for _, key := range []string{"credential_process", "credential_source", "sso_session", "sso_start_url", "login_session", "role_arn"} {
		if p.get(key) != "" {
			return fmt.Errorf("%s in an AWS profile is not supported; "+keysHint, key, p.name)
		}
	}
	if len(p.values) == 0 && p.name != defaultProfile {
		return fmt.Errorf("AWS_PROFILE names %q, which is not in AWS's files", p.name)
	}
	return s.setHostRole(p)
}

func (p profile) get(key string) string { return p.values[key] }

func (s *S3) setKeys(get func(key string) string, p profile) error {
	s.AccessKey, s.SecretKey, s.SessionToken = get("aws_access_key_id"), get("aws_secret_access_key"), get("aws_session_token")
	if s.AccessKey == "" || s.SecretKey == "" {
		return fmt.Errorf(keysHint, p.name)
	}
	return nil
}

// sts returns the address of the service that gives out roles, and a client for it.
func (s *S3) sts() (string, *http.Client, error) {
	address := credentials.DefaultSTSRoleEndpoint
	if strings.HasPrefix(s.Region, "cn-") {
		address = "https://sts." + s.Region + ".amazonaws.com.cn"
	} else if s.Region != "" {
		address = "https://sts." + s.Region + ".amazonaws.com"
	}
	transport, err := newTransport(s.CABundle)
	return cmp.Or(os.Getenv("AWS_ENDPOINT_URL_STS"), os.Getenv("AWS_ENDPOINT_URL"), address), &http.Client{Transport: transport, Timeout: stsTimeout}, err
}

// setWebIdentity trades a token, such as that of a Kubernetes service account, for a role.
func (s *S3) setWebIdentity(tokenFile, arn, session string) (err error) {
	role := new(credentials.IAM)
	role.EKSIdentity.TokenFile, role.EKSIdentity.RoleARN, role.EKSIdentity.RoleSessionName = tokenFile, arn, session
	role.Endpoint, role.Client, err = s.sts()
	s.Role = explained(role, "take a role with the web identity in "+tokenFile)
	return err
}

// setAssumedRole trades the keys of another profile for a role.
func (s *S3) setAssumedRole(p profile) error {
	source, err := readProfile(p.get("source_profile"))
	if err != nil {
		return err
	}
	var keys S3
	if err := keys.setKeys(source.get, source); err != nil {
		return err
	}
	role := &credentials.STSAssumeRole{Options: credentials.STSAssumeRoleOptions{
		AccessKey: keys.AccessKey, SecretKey: keys.SecretKey, SessionToken: keys.SessionToken, Location: cmp.Or(s.Region, "us-east-1"),
		RoleARN: p.get("role_arn"), RoleSessionName: cmp.Or(p.get("role_session_name"), "lockstep"), ExternalID: p.get("external_id"),
	}}
	role.STSEndpoint, role.Client, err = s.sts()
	s.Role = explained(role, "take the role "+p.get("role_arn"))
	return err
}

// setHostRole takes the role of the container, or else of the instance. Neither is asked through a proxy.
func (s *S3) setHostRole(p profile) error {
	role := &credentials.IAM{Client: &http.Client{Transport: new(http.Transport), Timeout: metadataTimeout}}
	if os.Getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")+os.Getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI") != "" {
		s.Role = explained(role, "take the container's role")
		return nil
	}
	hint := fmt.Sprintf(keysHint, p.name)
	if strings.EqualFold(os.Getenv("AWS_EC2_METADATA_DISABLED"), "true") {
		return errors.New(hint)
	}
	role.Endpoint = strings.TrimSuffix(cmp.Or(os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT"), p.get("ec2_metadata_service_endpoint")), "/")
	s.Role = explained(role, hint+"; take the instance's role")
	return nil
}

// explainedProvider says in its errors where the keys were to come from.
type explainedProvider struct {
	credentials.Provider
	doing string
}

func explained(p credentials.Provider, doing string) *credentials.Credentials {
	return credentials.New(explainedProvider{p, doing})
}

func (p explainedProvider) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	keys, err := p.Provider.RetrieveWithCredContext(cc)
	if err != nil {
		err = fmt.Errorf("%s: %w", p.doing, err)
	}
	return keys, err
}
