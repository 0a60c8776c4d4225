package s3client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	// sourceTimeout is how long requests may be held up by a source that does not answer.
	sourceTimeout = 3 * time.Second
	// rereadAfter lets rotated keys take effect, and retryAfter spares a failing source.
	rereadAfter = time.Minute
	retryAfter  = 2 * time.Second
)

var errNoCredentials = errors.New("no credentials")

// A source is one place to look for credentials.
type source struct {
	name string
	credentials.Provider
	// remote is a service that the environment names, whose failure may pass.
	remote bool
}

// sources returns where to look, in order. Each source is minio-go's, but its chain would ignore
// AWS_EC2_METADATA_DISABLED and keep quiet about why it found nothing. The AWS SDK's chain has another
// order than docs/guide/fleet.md, and falls back from a named profile to the machine's role.
func sources(c Config, getenv func(string) string) []source {
	if c.AccessKeyID != "" || c.SecretAccessKey != "" {
		return []source{{name: "the options", Provider: &credentials.Static{Value: credentials.Value{
			AccessKeyID: c.AccessKeyID, SecretAccessKey: c.SecretAccessKey, SessionToken: c.SessionToken, SignerType: credentials.SignatureV4,
		}}}}
	}
	profile := getenv("AWS_PROFILE")
	list := []source{
		{name: "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", Provider: &credentials.EnvAWS{}},
		{name: fmt.Sprintf("the profile %q", cmp.Or(profile, "default")), Provider: &credentials.FileAWSCredentials{}},
	}
	direct := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	switch {
	case profile != "":
		// Whoever names a profile does not mean the machine's role in its place.
	case getenv("AWS_WEB_IDENTITY_TOKEN_FILE") != "":
		list = append(list, source{"the web identity", &credentials.IAM{Client: http.DefaultClient}, true})
	case getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") != "" || getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI") != "":
		list = append(list, source{"the container's role", &credentials.IAM{Client: direct}, true})
	case !strings.EqualFold(strings.TrimSpace(getenv("AWS_EC2_METADATA_DISABLED")), "true"):
		list = append(list, source{name: "the instance's metadata", Provider: &credentials.IAM{Client: direct, Endpoint: getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT")}})
	}
	return list
}

// fetch gives up after sourceTimeout, since a profile's credential_process cannot be cancelled.
func (s source) fetch() (credentials.Value, error) {
	ctx, cancel := context.WithTimeout(context.Background(), sourceTimeout)
	defer cancel()
	var value credentials.Value
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = s.RetrieveWithCredContext(&credentials.CredContext{Client: http.DefaultClient, Context: ctx})
		done <- err
	}()
	select {
	case <-ctx.Done():
		return credentials.Value{}, fmt.Errorf("no answer within %v", sourceTimeout)
	case err := <-done:
		return value, s.judge(value, err)
	}
}

func (s source) judge(value credentials.Value, err error) error {
	_, fromFile := s.Provider.(*credentials.FileAWSCredentials)
	var unreadable *fs.PathError
	switch {
	case err != nil && fromFile && !errors.As(err, &unreadable):
		// The parser quotes the line that it stumbled over, which may be the secret's.
		reason, _, _ := strings.Cut(err.Error(), ": ")
		reason, _, _ = strings.Cut(reason, ` from "`)
		return errors.New(reason)
	case err != nil:
		return err
	case value.AccessKeyID == "" || value.SecretAccessKey == "":
		return errors.New("not set")
	}
	return nil
}

// A chain is the credentials.Provider that takes the first source to have any.
type chain struct {
	// sources is called for each look-up, so that one which hangs shares nothing with the next.
	sources func() []source

	// The library's lock guards these.
	value credentials.Value
	err   error
	until time.Time

	mu sync.Mutex
	// secrets are those of the latest credentials, and of the ones before.
	secrets []string
}

func (c *chain) IsExpired() bool { return c.err != nil || time.Now().After(c.until) }

func (c *chain) Retrieve() (credentials.Value, error) { return c.RetrieveWithCredContext(nil) }

func (c *chain) RetrieveWithCredContext(*credentials.CredContext) (credentials.Value, error) {
	if time.Now().Before(c.until) {
		return c.value, c.err
	}
	value, err := c.search()
	keep := retryAfter
	switch {
	case err == nil:
		c.mu.Lock()
		c.secrets = []string{value.SessionToken, value.SecretAccessKey, value.AccessKeyID, c.value.SessionToken, c.value.SecretAccessKey, c.value.AccessKeyID}
		c.mu.Unlock()
		c.value, c.err, keep = value, nil, rereadAfter
		if !value.Expiration.IsZero() {
			keep = max(retryAfter, time.Until(value.Expiration)/2)
		}
	case time.Until(c.value.Expiration) > rereadAfter:
		// What we have is still good.
		keep = rereadAfter / 2
	default:
		c.err = err
	}
	c.until = time.Now().Add(keep)
	return c.value, c.err
}

func (c *chain) search() (credentials.Value, error) {
	var reasons []string
	for _, s := range c.sources() {
		value, err := s.fetch()
		if err == nil {
			// A secret mounted from a file tends to end in a newline.
			for _, field := range []*string{&value.AccessKeyID, &value.SecretAccessKey, &value.SessionToken} {
				*field = strings.TrimSpace(*field)
			}
			return value, nil
		}
		if s.remote {
			return value, fmt.Errorf("getting credentials from %s: %w", s.name, err)
		}
		reasons = append(reasons, s.name+": "+err.Error())
	}
	return credentials.Value{}, fmt.Errorf("%w (%s)", errNoCredentials, strings.Join(reasons, "; "))
}

// scrub removes the credentials from what a server or a proxy has echoed.
func (c *chain) scrub(text string) string {
	c.mu.Lock()
	secrets := slices.Clone(c.secrets)
	c.mu.Unlock()
	for _, secret := range secrets {
		// A shorter one would strike ordinary words.
		if len(secret) >= 8 {
			text = strings.ReplaceAll(text, secret, "[hidden]")
		}
	}
	return text
}
