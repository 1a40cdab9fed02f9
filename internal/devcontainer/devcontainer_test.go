package devcontainer

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func loadText(t *testing.T, text string) (*Container, error) {
	dir := filepath.Join(t.TempDir(), "project", ".devcontainer")
	require.NoError(t, os.MkdirAll(dir, 0o755))
	for path, contents := range map[string]string{"devcontainer.json": text, "Dockerfile": "", "../../Dockerfile": ""} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, path), []byte(contents), 0o644))
	}
	require.NoError(t, os.Symlink("../..", filepath.Join(dir, "out")))
	return Load(filepath.Join(dir, "devcontainer.json"))
}

func TestAFileIsReadAsPeopleWriteIt(t *testing.T) {
	c, err := loadText(t, "\ufeff"+strings.ReplaceAll(`{ // a comment
		"name": "any", "customizations": {"editor": 1},
		"build": {"dockerfile": "Dockerfile", "context": "..", "args": {"A": "${localWorkspaceFolderBasename}"}},
		"containerUser": "root", "remoteUser": "dev", "workspaceFolder": "/workspaces/project/api",
		"containerEnv": {"A": "${containerWorkspaceFolder}", "B": "b", "GONE": "x"},
		"remoteEnv": {"PATH": "${containerEnv:PATH}:${containerEnv:B}\"$", "GONE": null},
		"forwardPorts": [3000, "localhost:3001"], "appPort": "8080:80",
		"onCreateCommand": ["make", "a b"], "postCreateCommand": {"b": "two", "a": "one ${HOME}"}, "postStartCommand": "",
	} // the end`, "\n", "\r\n"))
	require.NoError(t, err)
	assert.Equal(t, "project", filepath.Base(c.Checkout))
	assert.Equal(t, c.Checkout, c.Build.Context)
	assert.Equal(t, map[string]string{"A": "project"}, c.Build.Args)
	assert.Equal(t, []string{"dev", "/workspaces/project", "api/"}, []string{c.User, c.Folder, c.Dir})
	assert.Equal(t, map[string]string{"A": "/workspaces/project/api", "B": "b"}, c.Env)
	assert.Equal(t, map[string]string{"PATH": `"${PATH:-}:b\"\$"`}, c.DerivedEnv)
	assert.Equal(t, []Port{{3000, 3000}, {3001, 3001}, {8080, 80}}, c.Ports)
	assert.Equal(t, []Step{
		{"onCreateCommand", [][]string{{"make", "a b"}}},
		{"postCreateCommand", [][]string{{"/bin/sh", "-c", "one ${HOME}"}, {"/bin/sh", "-c", "two"}}},
	}, c.OnCreate)
	assert.Empty(t, c.OnStart)
	assert.Empty(t, c.LeftOut)
}

func TestAFileGrantsNothing(t *testing.T) {
	t.Setenv("TOKEN", "dummy-secret")
	c, err := loadText(t, `{"image": "debian", "initializeCommand": "touch x", "mounts": ["source=/,target=/host"],
		"runArgs": ["--privileged"], "privileged": true, "capAdd": [], "containerEnv": {"T": "${localEnv:TOKEN:none}"},
		"forwardPorts": [22, "db:5432", "0.0.0.0:8080:80"]}`)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"T": "none"}, c.Env)
	assert.Empty(t, c.Ports)
	assert.Len(t, c.LeftOut, 8)

	for text, want := range map[string]string{
		`{"image": "host"}`:                                         "not a registry's",
		`{"image": "dir:/"}`:                                        "not a registry's",
		`{"image": "dockerfile:.."}`:                                "not a registry's",
		`{"build": {"dockerfile": "../../Dockerfile"}}`:             "leads out",
		`{"build": {"dockerfile": "out/Dockerfile"}}`:               "leads out",
		`{"build": {"dockerfile": "Dockerfile", "context": "out"}}`: "leads out",
		`{"build": {"dockerfile": "Dockerfile", "context": "/"}}`:   "leads out",
		`{"image": "debian", "remoteEnv": {"A\nRUN x": ""}}`:        "not a variable's name",
		`{"image": "debian", "postCreateCommand": [1]}`:             "postCreateCommand is not",
		`{"dockerComposeFile": "compose.yaml"}`:                     "dockerComposeFile",
		fmt.Sprintf(`{"workspaceFolder": "%0100000d", "image": %q}`, 1, strings.Repeat("${localWorkspaceFolder}", 50)): "expand to more",
		`{"image": 1}`: "cannot be a JSON number",
		`{}`:           "no image",
		"{\n\n]":       "line 3",
	} {
		_, err := loadText(t, text)
		assert.ErrorContains(t, err, want, text)
	}
}

func TestALinkDoesNotChooseTheCheckout(t *testing.T) {
	other, err := loadText(t, `{"image": "debian"}`)
	require.NoError(t, err)
	link := filepath.Join(t.TempDir(), ".devcontainer")
	require.NoError(t, os.Symlink(filepath.Join(other.Checkout, ".devcontainer"), link))
	_, err = Load(filepath.Join(link, "devcontainer.json"))
	assert.ErrorContains(t, err, "leads out")
}
