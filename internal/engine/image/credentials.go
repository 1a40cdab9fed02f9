//go:build linux

package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"

	"github.com/sandbox/sandbox/internal/text/decode"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A loginFile is the part of Docker's config.json, or of Podman's auth.json, that holds logins.
type loginFile struct {
	Auths map[string]struct {
		Auth, Username, Password, IdentityToken string
	}
	CredsStore  string
	CredHelpers map[string]string
}

// A login is for one registry. An empty user with a secret is an identity token, and the zero value is no login.
type login struct{ user, secret string }

// findLogin returns the first login for a repository in any of the loginFiles. host is where its registry answers. If
// there is no login, the error says what could not be read; a public image can be pulled all the same.
func findLogin(ctx context.Context, host string, name reference.Named) (login, error) {
	var errs []error
	for _, path := range loginFiles() {
		found, err := loginFrom(ctx, path, serverName(host), name)
		if found != (login{}) {
			return found, nil
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", path, err))
		}
	}
	return login{}, errors.Join(errs...)
}

// loginFiles returns the paths at which Docker and Podman keep logins.
func loginFiles() []string {
	paths := []string{
		os.Getenv("REGISTRY_AUTH_FILE"),
		below(cmp.Or(os.Getenv("DOCKER_CONFIG"), below(os.Getenv("HOME"), ".docker")), "config.json"),
		cmp.Or(below(os.Getenv("XDG_RUNTIME_DIR"), "containers/auth.json"),
			fmt.Sprintf("/run/containers/%d/auth.json", os.Getuid())),
		below(userConfigDir(), "containers/auth.json"),
	}
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

// userConfigDir returns the user's directory for configuration, or "" if there is none.
func userConfigDir() string {
	dir, _ := os.UserConfigDir()
	return dir
}

// below returns the path of name in dir, or "" if dir is empty.
func below(dir, name string) string {
	if dir == "" {
		return ""
	}
	return filepath.Join(dir, name)
}

// loginFrom returns the login that the file at path has for a repository. server is from serverName.
func loginFrom(ctx context.Context, path, server string, name reference.Named) (login, error) {
	var file loginFile
	if err := readConfig(path, json.Unmarshal, &file); err != nil {
		return login{}, err
	}
	helpers := file.CredHelpers
	helper := cmp.Or(helpers[server], helpers[hostOf(server)], helpers[reference.Domain(name)], file.CredsStore)
	if helper != "" {
		return askHelper(ctx, helper, server)
	}
	// Podman's keys are the repository, or any part of its name from the start. Docker's are the host, or a URL.
	var keys []string
	for key := name.Name(); key != "."; key = filepath.Dir(key) {
		keys = append(keys, key)
	}
	keys = append(keys, server)
	for _, key := range slices.Sorted(maps.Keys(file.Auths)) {
		if key == hostOf(server) || strings.Contains(key, "://") && hostOf(key) == hostOf(server) {
			keys = append(keys, key)
		}
	}
	for _, key := range keys {
		entry, ok := file.Auths[key]
		switch {
		case !ok:
			continue
		case entry.IdentityToken != "":
			return login{secret: entry.IdentityToken}, nil
		case entry.Auth == "":
			return login{entry.Username, entry.Password}, nil
		}
		pair, err := base64.StdEncoding.DecodeString(entry.Auth)
		if err != nil {
			return login{}, fmt.Errorf("the login for %s is not base64", key)
		}
		user, secret, _ := strings.Cut(string(pair), ":")
		return login{user, secret}, nil
	}
	return login{}, nil
}

// serverName returns the key under which Docker keeps the login for host. The key of the default registry is a URL
// from the first version of its protocol.
func serverName(host string) string {
	if bare, err := reference.ParseNormalizedNamed("image"); err == nil {
		domain := reference.Domain(bare)
		if endpoint, _ := docker.DefaultHost(domain); host == endpoint {
			return "https://index." + domain + "/v1/"
		}
	}
	return host
}

// hostOf returns the host in a key of Docker's configuration, which may be a URL.
func hostOf(server string) string {
	host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(server, "https://"), "http://"), "/")
	return host
}

// readConfig parses one of Docker's or Podman's files into config. It leaves config alone if the file is empty or
// absent, or if this user may not look for it.
func readConfig(path string, parse func([]byte, any) error, config any) error {
	if _, err := os.Stat(path); err != nil {
		return nil //nolint:nilerr // that is not this user's file
	}
	data, err := os.ReadFile(path)
	text := strings.TrimSpace(decode.Text(data))
	if err != nil || text == "" {
		return err
	}
	return parse([]byte(text), config)
}

// askHelper gets the login for server from a Docker credential helper.
func askHelper(ctx context.Context, helper, server string) (login, error) {
	cmd := exec.CommandContext(ctx, "docker-credential-"+helper, "get")
	cmd.Stdin = strings.NewReader(server)
	cmd.WaitDelay = time.Second
	output, err := cmd.Output()
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return login{}, fmt.Errorf("its credential helper %.80q is not installed", cmd.Args[0])
	case err != nil && bytes.Contains(output, []byte("credentials not found")):
		return login{}, nil
	case err != nil:
		return login{}, fmt.Errorf("%.80q: %w: %s", cmd.Args[0], err, printable.Line(string(output)))
	}
	var answer struct{ Username, Secret string }
	if json.Unmarshal(output, &answer) != nil {
		return login{}, fmt.Errorf("%.80q did not answer in JSON", cmd.Args[0])
	}
	if answer.Username == "<token>" {
		answer.Username = ""
	}
	return login{answer.Username, answer.Secret}, nil
}
