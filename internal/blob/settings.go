package blob

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"gopkg.in/ini.v1"
)

// standardSettings completes BUCKET/PREFIX from AWS's variables and files, in the order that its tools use. It connects to nothing.
func standardSettings(location string) (S3, error) {
	var s S3
	s.Bucket, s.Prefix, _ = strings.Cut(location, "/")
	if s.Bucket == "" || strings.ContainsAny(s.Bucket, "@:") {
		return s, errors.New("an S3 address is s3://BUCKET/PREFIX; give the host in AWS_ENDPOINT_URL, and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	p, err := readProfile(cmp.Or(os.Getenv("AWS_PROFILE"), defaultProfile))
	if err != nil {
		return s, err
	}
	s.Endpoint = cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), p.values["s3.endpoint_url"], p.values["endpoint_url"])
	s.Region = cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION"), p.values["region"])
	s.CABundle = cmp.Or(os.Getenv("AWS_CA_BUNDLE"), p.values["ca_bundle"])
	s.Addressing = p.values["s3.addressing_style"]
	return s, s.findIdentity(p)
}

const defaultProfile = "default"

// profile is what the config file and the credentials file say under one name.
type profile struct {
	name   string
	values map[string]string
}

func readProfile(name string) (profile, error) {
	p := profile{name, map[string]string{}}
	config, err := section("AWS_CONFIG_FILE", "config", "profile "+name)
	if err != nil {
		return p, err
	}
	keys, err := section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
	if keys["aws_access_key_id"] != "" { // keys are taken whole from one file
		delete(config, "aws_secret_access_key")
		delete(config, "aws_session_token")
	}
	maps.Copy(p.values, config)
	maps.Copy(p.values, keys)
	return p, err
}

// section reads one section of a file in ~/.aws, or of the file that a variable names. Nested keys are "s3.KEY".
func section(variable, base, name string) (map[string]string, error) {
	path := os.Getenv(variable)
	if path == "" {
		home, err := os.UserHomeDir()
		if err != nil {
			return nil, nil
		}
		path = filepath.Join(home, ".aws", base)
	}
	file, err := ini.LoadSources(ini.LoadOptions{Loose: true, AllowNestedValues: true, IgnoreInlineComment: true}, path)
	if err != nil {
		// The parser's message quotes the line, which may hold a key.
		return nil, fmt.Errorf("%s cannot be read as an AWS settings file", path)
	}
	if name == "profile default" && !file.HasSection(name) {
		name = "default"
	}
	values := file.Section(name).KeysHash()
	nested := file.Section(name).Key("s3").NestedValues()
	if services := values["services"]; services != "" {
		nested = append(nested, file.Section("services "+services).Key("s3").NestedValues()...)
	}
	for _, line := range nested {
		key, value, _ := strings.Cut(line, "=")
		values["s3."+strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	return values, nil
}
