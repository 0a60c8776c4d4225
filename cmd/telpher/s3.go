package main

import (
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/s3"
)

// s3Flags go with each command's own --s3. Credentials have no flag, since other users can read a command line.
type s3Flags struct {
	S3Endpoint    string `name:"s3-endpoint" env:"TELPHER_S3_ENDPOINT" placeholder:"URL" help:"Server of --s3, such as http://127.0.0.1:8333. Default: AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL, or Amazon's."`
	S3Region      string `name:"s3-region" env:"TELPHER_S3_REGION" placeholder:"NAME" help:"Region of --s3. Default: AWS_REGION, or what the server says."`
	S3Connections int    `name:"s3-connections" env:"TELPHER_S3_CONNECTIONS" nonzero:"" placeholder:"N" help:"Ranges of 8MiB to read from --s3 at once. Default: 32."`
}

func (f s3Flags) s3Options(url string) s3.Options {
	return s3.Options{URL: url, Endpoint: f.S3Endpoint, Region: f.S3Region, Connections: f.S3Connections}
}

// s3Backends returns the tier that --s3 names, if it was given.
func (f s3Flags) s3Backends(url *string) ([]kvcache.Backend, error) {
	switch {
	case url != nil:
		return []kvcache.Backend{s3.New(f.s3Options(*url))}, nil
	case f.S3Endpoint != "" || f.S3Region != "":
		return nil, usagef("--s3-endpoint and --s3-region need a bucket: give --s3 s3://bucket/prefix")
	}
	return nil, nil
}
