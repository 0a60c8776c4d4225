package s3client

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// maxPrefixBytes leaves room for a part's name within S3's 1,024 bytes.
const maxPrefixBytes = 768

var errSecretInURL = errors.New("it holds a user name, a password or a query, and so is not shown: give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")

// A location is a folder in a bucket. It holds no secret.
type location struct {
	// Prefix is empty or ends in a slash.
	Bucket, Prefix string
	endpoint       *url.URL
	region         string
}

func (l location) String() string {
	return fmt.Sprintf("s3://%s at %s", strings.TrimSuffix(l.Bucket+"/"+l.Prefix, "/"), l.endpoint)
}

// locate quotes a value in its errors only once that cannot be a mistyped key and secret.
func locate(c Config, getenv func(string) string) (l location, err error) {
	if l.Bucket, l.Prefix, err = parseURL(strings.TrimSpace(c.URL)); err != nil {
		return l, fmt.Errorf("the S3 URL: %w", err)
	}
	endpoint := cmp.Or(c.Endpoint, getenv("AWS_ENDPOINT_URL_S3"), getenv("AWS_ENDPOINT_URL"), "s3.amazonaws.com")
	if l.endpoint, err = parseEndpoint(strings.TrimSpace(endpoint)); err != nil {
		return l, fmt.Errorf("the S3 endpoint: %w", err)
	}
	l.region = strings.TrimSpace(cmp.Or(c.Region, getenv("AWS_REGION"), getenv("AWS_DEFAULT_REGION")))
	if s3utils.IsS3ExpressBucket(l.Bucket) && s3utils.IsAmazonEndpoint(*l.endpoint) && !s3utils.IsAmazonExpressRegionalEndpoint(*l.endpoint) {
		return l, fmt.Errorf("%q is a directory bucket (S3 Express), which %s does not serve: give the endpoint s3express-control.%s.amazonaws.com, or use a general purpose bucket",
			l.Bucket, l.endpoint.Host, cmp.Or(l.region, "REGION"))
	}
	return l, nil
}

func parseURL(text string) (bucket, prefix string, err error) {
	if strings.ContainsAny(text, "@?") {
		return "", "", errSecretInURL
	}
	path, ok := strings.CutPrefix(text, "s3://")
	bucket, prefix, _ = strings.Cut(path, "/")
	if !ok || strings.Contains(bucket, ":") {
		return "", "", errors.New("want s3://bucket or s3://bucket/prefix, with the server given as the endpoint")
	}
	if err := s3utils.CheckValidBucketName(bucket); err != nil {
		return "", "", fmt.Errorf("bucket %.80q: %w", bucket, err)
	}
	if prefix = strings.Trim(prefix, "/"); prefix == "" {
		return bucket, "", nil
	}
	if len(prefix) > maxPrefixBytes || !utf8.ValidString(prefix) || strings.ContainsFunc(prefix, unicode.IsControl) {
		return "", "", fmt.Errorf("the prefix %.80q is not text of up to %d bytes", prefix, maxPrefixBytes)
	}
	// Some servers resolve these, and then list other names than were written.
	if slices.ContainsFunc(strings.Split(prefix, "/"), func(step string) bool { return step == "" || step == "." || step == ".." }) {
		return "", "", fmt.Errorf(`the prefix %q has a step that is empty, "." or ".."`, prefix)
	}
	return bucket, prefix + "/", nil
}

func parseEndpoint(text string) (*url.URL, error) {
	if strings.ContainsAny(text, "@?") {
		return nil, errSecretInURL
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || (u.Scheme != "http" && u.Scheme != "https") || strings.Trim(u.Path, "/") != "" {
		return nil, errors.New("want https://host, https://host:port or the same with http, and no path")
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host}, nil
}
