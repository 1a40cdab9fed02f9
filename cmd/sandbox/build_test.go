//go:build linux

package main

import (
	"bufio"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// project returns a directory with files, given as names and texts. The user gets the image built:shell.
func (u *user) project(pairs ...string) string {
	u.succeed("images", "tag", exampletest.Image(u.T), "shell")
	dir := filepath.Join(u.TempDir(), "project")
	for pair := range slices.Chunk(pairs, 2) {
		require.NoError(u, os.MkdirAll(filepath.Dir(filepath.Join(dir, pair[0])), 0o755))
		require.NoError(u, os.WriteFile(filepath.Join(dir, pair[0]), []byte(pair[1]), 0o644))
	}
	return dir
}

func TestAnImageIsBuiltRunAndCommitted(t *testing.T) {
	u := newUser(t)
	dir := u.project("Dockerfile", `FROM built:shell
ARG WORD
RUN printf '\033]0;title\a%s\n' $WORD | tee /word
ENTRYPOINT ["sh", "-c"]
CMD ["tail -c 3 /word"]`)
	got := u.run("build", "-t", "app", "--build-arg", "WORD=hi", dir)
	assert.Equal(u, outcome{0, "built:app\n", got.stderr}, got)
	assert.NotContains(u, got.stderr, "\033")
	assert.Contains(u, u.run("build", "-t", "app", "--build-arg", "WORD=hi", dir).stderr, "/word (cached)")
	assert.Equal(u, "hi", u.succeed("run", "--image", "built:app"))

	u.succeed("run", "--image", "built:app", "--name", "n", "sh", "-c", "echo no >/word")
	u.succeed("images", "commit", "n", "app:changed")
	archive := filepath.Join(t.TempDir(), "app.tar")
	u.succeed("images", "export", "app:changed", archive)
	u.succeed("images", "rm", "app", "app:changed")
	assert.Regexp(u, `^IMAGE .*\nbuilt:shell [^\n]*$`, u.succeed("images"))
	assert.Equal(u, "no", u.succeed("run", "--image", "docker-archive:"+archive))
}

func TestAFailedStepNamesItsRemedy(t *testing.T) {
	u := newUser(t)
	dir := u.project("Dockerfile", "FROM built:shell\nRUN echo half >/file; wget -q http://files.test/")
	got := u.run("build", "-q", "-t", "app", dir)
	assert.Equal(u, 125, got.status)
	assert.Regexp(u, `(?s)wget: .*Dockerfile:2: RUN .*--allow files.test`, got.stderr)
	assert.Equal(u, "half\n", u.pipe("cat /file", "build", "--enter", "-t", "app", dir).stdout)
}

func TestAKillOrAFullDiskLeavesNoHalfImage(t *testing.T) {
	u, disk := newUser(t), testenv.SmallDisk(t, 256<<20)
	u.env = append(u.env, "SANDBOX_STATE_DIR="+disk.Dir+"/state")
	const start = "FROM built:shell\nRUN echo $RANDOM$RANDOM >/first\n"
	dir := u.project("Dockerfile", start, "killed", start+"RUN echo began; sleep 600",
		"large", start+"RUN head -c 40000000 /dev/urandom >/large")
	args := []string{"build", "--provider=runc", "-t", "app", dir}
	building := u.command(append(args, "-f", dir+"/killed")...)
	progress, err := building.StderrPipe()
	require.NoError(u, err)
	require.NoError(u, building.Start())
	for lines := bufio.NewScanner(progress); strings.TrimSpace(lines.Text()) != "began"; {
		require.True(u, lines.Scan())
	}
	require.NoError(u, building.Process.Kill())
	statusOf(building)
	assert.NotContains(u, u.succeed("images"), "built:app")
	assert.Contains(u, u.run(args...).stderr, "/first (cached)")
	before := u.succeed("images")

	for _, room := range []int64{20 << 20, 60 << 20, 100 << 20} {
		disk.Fill(t, room)
		got := u.run(append(args, "-f", dir+"/large")...)
		assert.Equal(u, 125, got.status, "with %d bytes", room)
		assert.Regexp(u, `(?s)/first \(cached\).*(?i:space)`, got.stderr)
		disk.Free(t)
		assert.Equal(u, before, u.succeed("images"))
		u.succeed("gc")
	}
	u.succeed(append(args, "-f", dir+"/large")...)
	assert.Equal(u, "40000000", u.succeed("run", "--provider=runc", "--image=built:app", "sh", "-c", "wc -c </large"))
}

func TestADevContainerIsASpecFile(t *testing.T) {
	u := newUser(t)
	dir := u.project("source", "code", ".devcontainer/Dockerfile", "FROM built:shell\nARG A\nENV OWN=$A",
		".devcontainer/devcontainer.json", `{
		"build": {"dockerfile": "Dockerfile", "args": {"A": "built"}}, "remoteUser": "1000",
		"remoteEnv": {"ALL": "${containerEnv:OWN} ${localEnv:ONLY_ON_THE_HOST:unset}"},
		"initializeCommand": "touch ran-on-the-host", "mounts": ["source=/etc,target=/host,type=bind"],
		"postCreateCommand": "cat /workspaces/project/source >>log", "postStartCommand": ["sh", "-c", "echo + >>log"],
	}`)
	args := []string{"run", "--name=dev", "-f", dir + "/.devcontainer/devcontainer.json", "sh", "-c"}
	got := u.run(append(args, "echo $ALL $(id -u) $(cat log); ls /host")...)
	assert.Equal(u, "built unset 1000 code+\n", got.stdout, got.stderr)
	assert.Regexp(u, `(?s)initializeCommand is left out.*mounts is left out.*/host: No such file`, got.stderr)
	assert.Equal(u, "code+\n+\n", u.run(append(args, "cat log")...).stdout)
	assert.NoFileExists(u, dir+"/log")
}
