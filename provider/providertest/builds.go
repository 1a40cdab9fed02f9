package providertest

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

var buildCases = withPersistence(provider.Filesystem,
	newCase("EachStepIsALayer", stepsAreLayers, provider.OCIImages),
	newCase("AStepKeepsItsOwners", stepsKeepOwners, provider.OCIImages, provider.Users),
	newCase("AStepHasThePolicyAndNoSecret", stepsHaveThePolicy, provider.OCIImages, provider.Egress),
)

// build builds a Dockerfile on the engine, in which "base" is the suite's image unless opts says otherwise.
func (e *env) build(dockerfile string, opts build.Options) (build.Image, error) {
	opts.Name, opts.Dockerfile = "suite/"+strings.ToLower(path.Base(e.Name())), []byte(dockerfile)
	opts.Images = map[string]string{"base": cmp.Or(opts.Spec.Image, e.image)}
	opts.Spec.Isolation = e.Provider.Isolation()
	return build.Build(e.ctx, e.manager, opts)
}

// stepsAreLayers checks that an image has what its steps changed, and nothing of their mounts.
func stepsAreLayers(e *env) {
	dir := e.TempDir()
	require.NoError(e, os.WriteFile(filepath.Join(dir, "input"), []byte("bound\n"), 0o644))
	const dockerfile = `FROM base
WORKDIR /app
RUN --mount=source=input,target=/mnt/in/input --mount=type=cache,target=/var/cache/kept <<END
set -e
cat /mnt/in/input >copied
echo cached >/var/cache/kept/file
rm /bin/yes
(head -c 3000000 /dev/zero; echo end) >mostly-zeros
END
RUN --mount=type=cache,target=/var/cache/kept cat /var/cache/kept/file >>copied
CMD ["cat", "copied"]`
	img, err := e.build(dockerfile, build.Options{Context: dir})
	require.NoError(e, err)
	b := e.create(sandbox.Spec{Image: "built:" + img.Name})
	assert.Equal(e, "bound\ncached", b.output(sandbox.Cmd{Args: b.Info().Startup.Args()}))
	assert.True(e, b.read("mostly-zeros") == string(make([]byte, 3000000))+"end\n")
	for _, absent := range []string{"/mnt", "/var/cache", "/bin/yes"} {
		_, err := b.Files().Lstat(e.ctx, absent)
		assert.ErrorIs(e, err, fs.ErrNotExist, absent)
	}

	again, err := e.build(dockerfile, build.Options{Context: dir, OnStep: func(step build.Step) {
		assert.Empty(e, step.Log, "line %d has run again", step.Line)
	}})
	require.NoError(e, err)
	assert.Equal(e, img, again)
}

// stepsKeepOwners checks that owners last through a step's layer, and through a copy from it.
func stepsKeepOwners(e *env) {
	img, err := e.build(`FROM base AS first
USER app
WORKDIR /home/app
RUN echo mine >file && chmod 640 file
FROM first
COPY --from=first /home/app/file /copy`, build.Options{})
	require.NoError(e, err)
	b := e.create(sandbox.Spec{Image: img.Ref})
	assert.Equal(e, "app 640\napp 640\napp", b.output(shell("stat -c '%U %a' file /copy; id -un")))
}

// stepsHaveThePolicy checks that a step's secret reaches its host and no file, and that a denial fails with the host.
func stepsHaveThePolicy(e *env) {
	mock, requests := e.startEchoServer()
	opts := build.Options{Spec: sandbox.Spec{
		Image:  e.fetchImage(mock),
		Egress: egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")},
	}}
	var output syncBuffer
	opts.Output = &output
	_, err := e.build(`FROM base
RUN --mount=type=secret,id=KEY cat /run/secrets/KEY && fetch https://api.test Authorization "$(cat /run/secrets/KEY)"
RUN ! ls /run/secrets/KEY && fetch https://cdn.test | grep -q ^200`, opts)
	failure, isStep := errors.AsType[*build.StepError](err)
	require.True(e, isStep, "%v", err)
	assert.Equal(e, 3, failure.Line, "%v: %s", err, &output)
	assert.ErrorContains(e, err, "cdn.test:443")
	assert.Equal(e, "api.test "+dummySecret+"\n", requests.String())
	assert.NotContains(e, output.String(), dummySecret)
}
