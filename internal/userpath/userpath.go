// Package userpath reads a path as people write it where no shell has seen it: in a
// variable, a manifest or a program's options. It is used as meant, or refused.
package userpath

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strings"
)

var (
	scheme   = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*://`)
	variable = regexp.MustCompile(`\$[A-Za-z_{(]|\{\{`)
	quoted   = regexp.MustCompile("^[\"'`‘“]|[\"'`’”]$")
	// A list has a separator before the start of another path or at its end, or brackets around it.
	list = regexp.MustCompile(`[,:;]\s*(/|~|\.\.?/|$)|\s~?/|^\[.*\]$`)
	// A pattern has a shell's wildcards.
	pattern = regexp.MustCompile(`[*?{\[]`)
)

// Expand returns the path that text stands for. An error gives only the cause, and leaves naming the text to the caller.
// The result is not to be expanded again: escapes in a file URL are how to name what is otherwise refused.
func Expand(text string) (string, error) {
	switch {
	case strings.TrimSpace(text) == "":
		return "", errors.New("it is empty")
	case strings.TrimSpace(text) != text:
		return "", errors.New("it begins or ends with white space")
	case strings.ContainsAny(text, "\n\r\uFEFF"):
		return "", errors.New("it has a line break or a byte-order mark in it")
	case quoted.MatchString(text):
		return "", errors.New("it begins or ends with a quote, which only a shell takes away")
	case variable.MatchString(text):
		return "", errors.New("it has a variable that nothing has expanded")
	case text[0] == '-':
		return "", errors.New("it looks like a flag; if it is a name, put ./ before it")
	case text[0] == '~':
		return inHome(text[1:])
	case isFileURL(text):
		return fromURL(text)
	case strings.HasPrefix(strings.ToLower(text), "s3:/"):
		return "", errors.New("it is a bucket, which has a setting of its own (--s3)")
	case scheme.MatchString(text):
		return "", errors.New("it is a URL, and only file:/// names a path")
	}
	return text, nil
}

// ExpandDir is Expand for a cache's directory, which is made if it is missing, so that a list would pass for one.
func ExpandDir(text string) (string, error) {
	path, err := Expand(text)
	isURL := isFileURL(text)
	if isURL {
		text = text[len("file:"):]
	}
	if err == nil && list.MatchString(text) {
		return "", errors.New("it looks like a list; give --dir once for each drive, or a program a list of paths")
	}
	if err == nil && !isURL && pattern.MatchString(text) {
		if _, err := os.Stat(path); err != nil {
			return "", errors.New("it looks like a pattern, which only a shell expands; give each path in full, or make a folder of this name")
		}
	}
	return path, err
}

// URL returns a text that Expand and ExpandDir take for a path, whatever is in it. For "" it returns "".
func URL(path string) string {
	if path == "" {
		return ""
	} else if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	return "file://" + strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(path))
}

// SplitList cuts text at its colons, but for those of URLs.
func SplitList(text string) (paths []string) {
	for more := true; more; {
		skip := len(scheme.FindString(text))
		if isFileURL(text) {
			skip = len("file:")
		}
		var path, rest string
		path, rest, more = strings.Cut(text[skip:], ":")
		paths, text = append(paths, text[:skip]+path), rest
	}
	return paths
}

// isFileURL takes one slash too, which is what Python's Path leaves of three.
func isFileURL(text string) bool { return strings.HasPrefix(strings.ToLower(text), "file:/") }

func fromURL(text string) (string, error) {
	parsed, err := url.Parse(text)
	switch {
	case err != nil:
		return "", errors.Unwrap(err)
	case parsed.Host != "" && !strings.EqualFold(parsed.Host, "localhost") || parsed.Path == "" || parsed.User != nil:
		return "", errors.New("a file on this host has three slashes, as in file:///mnt/kv")
	case strings.ContainsAny(text, "?#"):
		return "", errors.New("a URL's path ends at ? or #; write them as %3F and %23")
	}
	return parsed.Path, nil
}

func inHome(text string) (string, error) {
	name, _, _ := strings.Cut(text, "/")
	home := os.Getenv("HOME")
	if name != "" || home == "" {
		find := func() (*user.User, error) { return user.Lookup(name) }
		if name == "" {
			find = user.Current
		}
		account, err := find()
		if err != nil {
			return "", fmt.Errorf("~%s has no home: %w", name, err)
		}
		home = account.HomeDir
	}
	if !filepath.IsAbs(home) {
		return "", fmt.Errorf("the home of ~%s is %q, which is no absolute path", name, home)
	}
	return home + text[len(name):], nil
}
