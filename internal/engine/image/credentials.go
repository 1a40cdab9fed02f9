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
	"io/fs"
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

// dockerConfig is the part of Docker's config.json that holds logins.
type dockerConfig struct {
	Auths map[string]struct {
		Auth, Username, Password, IdentityToken string
	}
	CredsStore  string
	CredHelpers map[string]string
}

// credentials finds a registry's login as Docker would. An empty user with a
// secret is an identity token, and two empty strings are no login.
func credentials(ctx context.Context, host string) (user, secret string, err error) {
	config, err := readDockerConfig()
	if err != nil {
		return "", "", err
	}
	server := serverName(host)
	helper := cmp.Or(config.CredHelpers[server], config.CredHelpers[hostOf(server)], config.CredsStore)
	if helper != "" {
		return askHelper(ctx, helper, server)
	}
	for _, key := range append([]string{server}, slices.Sorted(maps.Keys(config.Auths))...) {
		login, ok := config.Auths[key]
		switch {
		case !ok || hostOf(key) != hostOf(server):
			continue
		case login.IdentityToken != "":
			return "", login.IdentityToken, nil
		case login.Auth == "":
			return login.Username, login.Password, nil
		}
		pair, err := base64.StdEncoding.DecodeString(login.Auth)
		if err != nil {
			return "", "", fmt.Errorf("the login for %s in Docker's configuration is not base64", key)
		}
		user, secret, _ = strings.Cut(string(pair), ":")
		return user, secret, nil
	}
	return "", "", nil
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

// readDockerConfig reads Docker's config.json. A file that is absent or empty has no logins.
func readDockerConfig() (config dockerConfig, _ error) {
	dir := os.Getenv("DOCKER_CONFIG")
	if dir == "" {
		home, err := os.UserHomeDir()
		if err != nil {
			return config, nil //nolint:nilerr // without a home there are no logins
		}
		dir = filepath.Join(home, ".docker")
	}
	path := filepath.Join(dir, "config.json")
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return config, nil
	}
	if err != nil {
		return config, fmt.Errorf("read logins from %s: %w", path, err)
	}
	text := strings.TrimSpace(decode.Text(data))
	if text == "" {
		return config, nil
	}
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		return config, fmt.Errorf("read logins from %s: %w", path, err)
	}
	return config, nil
}

// askHelper gets the login for server from a Docker credential helper.
func askHelper(ctx context.Context, helper, server string) (user, secret string, err error) {
	cmd := exec.CommandContext(ctx, "docker-credential-"+helper, "get")
	cmd.Stdin = strings.NewReader(server)
	cmd.WaitDelay = time.Second
	output, err := cmd.Output()
	if err != nil {
		if bytes.Contains(output, []byte("credentials not found")) {
			return "", "", nil
		}
		return "", "", fmt.Errorf("%s: %w: %s", cmd.Args[0], err, printable.Line(string(output)))
	}
	var login struct{ Username, Secret string }
	if json.Unmarshal(output, &login) != nil {
		return "", "", fmt.Errorf("%s did not answer in JSON", cmd.Args[0])
	}
	if login.Username == "<token>" {
		login.Username = ""
	}
	return login.Username, login.Secret, nil
}
