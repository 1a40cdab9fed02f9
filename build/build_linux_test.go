package build_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
)

func TestCopyAndAddWriteWhatDockerWould(t *testing.T) {
	f := newFixture(t)
	outside := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(outside, []byte("the host's"), 0o644))
	archive := imagetest.Tar(t, imagetest.Symlink("up", ".."), imagetest.File("up/f", 0o600, "1").OwnedBy(7),
		imagetest.File("../../g", 0o644, "2"))
	f.write("a.txt", "a", "b.txt", "b", "dir/c", "c", "dir/sub/d.go", "d", "dir/out", "-> "+outside, "link", "-> /dir/c",
		"up", "-> ../../a.txt", "tree/lib/new", "n", "hidden/x", "x", "hidden/kept", "k", "pack.tar", string(archive),
		".dockerignore", "\ufeffhidden\r\n!hidden/kept\r\n")
	require.NoError(t, os.Chmod(filepath.Join(f.opts.Context, "b.txt"), fs.ModeSetuid|0o755))
	for instruction, want := range map[string]string{
		"COPY a.txt /x":                          "x a",
		"COPY *.txt new/":                        "new/, new/a.txt a, new/b.txt b",
		"COPY a.txt none* /etc":                  "etc/, etc/a.txt a",
		"COPY dir /d":                            "d/, d/c c, d/out " + outside + ", d/sub/, d/sub/d.go d",
		"COPY link up ../a.txt /d/":              "d/, d/link c, d/up a, d/a.txt a",
		"COPY hidden /d":                         "d/, d/kept k",
		"COPY a.txt /lib/":                       "usr/, usr/lib/, usr/lib/a.txt a",
		"COPY --link a.txt /lib/":                "lib/, lib/a.txt a",
		"COPY tree/lib /lib":                     "usr/, usr/lib/, usr/lib/new n",
		"COPY --chown=app --chmod=go-r a.txt d/": "d/ 12:34, d/a.txt 600 12:34 a",
		"COPY --exclude=sub --exclude=o* dir /":  "c c",
		"COPY --parents dir/./**/*.go /d/":       "d/, d/sub/, d/sub/d.go d",
		"COPY --from=base /etc/passwd /p":        "p root:x:0:0:::\napp:x:12:34:::",
		"COPY <<END /f\n$PATH\nEND":              "f /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"COPY <<'END' /f\n$PATH\nEND":            "f $PATH",
		"ADD pack.tar /d":                        "d/, d/up .., d/f 600 7:7 1, d/g 2",
		"USER app\nWORKDIR /etc/new":             "etc/, etc/new/ 12:34",
	} {
		_, entries := f.export(f.build("FROM base\n" + instruction))
		assert.Equal(t, want, strings.Join(entries, ", "), instruction)
	}
}

func TestAFaultIsAnErrorWithItsLine(t *testing.T) {
	f := newFixture(t)
	outside := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "secret"), []byte("the host's"), 0o644))
	f.write("out", "-> "+outside, "loop", "-> loop", "ignored", "", ".dockerignore", "ignored", ".wh.etc", "")
	for instruction, want := range map[string]string{
		"COPPY a b":                                  "unknown instruction: COPPY",
		"COPY out/secret /":                          "is not in the context",
		"COPY " + outside + "/secret /":              "is not in the context",
		"COPY ignored /":                             "is ignored",
		"COPY loop /":                                "too many levels",
		"COPY .wh.etc /":                             "means that a file is removed",
		"COPY --chown=nobody .dockerignore /":        `no "nobody"`,
		"COPY --from=0 / /":                          "needs itself",
		"COPY --from=dir:" + outside + " / /":        "no image of a registry",
		"FROM host":                                  "no image of a registry",
		"FROM oci:" + outside:                        "no image of a registry",
		"FROM --platform=linux/s390x base":           "the platform",
		"RUN --mount=source=out/secret,dst=/s":       "there is no command|is not in the context",
		"RUN --mount=type=ssh true":                  "type ssh",
		"RUN --mount=type=secret,id=K,required true": `needs the secret "K"`,
		"RUN --network=host true":                    "--network=host",
		"RUN --security=insecure true":               "--security=insecure",
		"ADD git@git.test:a/b.git /":                 "git repository",
		"ADD http://files.test/a /":                  "files.test:80",
		"RUN --mount=type=cache,id=a,dst=/a --mount=type=cache,id=a,dst=/b true": "two mounts",
		"EXPOSE 70000":          "no range of ports",
		"RUN echo said; exit 3": "status 3",
	} {
		_, err := f.try("FROM base\n\n" + instruction)
		failure, isStep := errors.AsType[*build.StepError](err)
		if assert.True(t, isStep, "%s: %v", instruction, err) {
			assert.Regexp(t, "^Dockerfile:3: .*("+want+")", failure.Error())
			assert.Equal(t, failure.ExitCode == 3, string(failure.Output) == "said\n")
		}
	}
	images, err := build.List(t.Context(), f.m)
	require.NoError(t, err)
	assert.Empty(t, images)

	f.write("Dockerfile", "-> "+outside+"/secret")
	_, err = build.Build(t.Context(), f.m, f.opts)
	assert.ErrorContains(t, err, "a link that leads out")
	f.opts.Context = filepath.Dir(f.stateDir)
	_, err = f.try("FROM scratch")
	assert.ErrorIs(t, err, sandbox.ErrInvalid, "the manager's own files are no context")
}

func TestWhatMultipliesIsRefused(t *testing.T) {
	f := newFixture(t)
	for i := range 2000 {
		f.write(fmt.Sprint("links/", i), "-> .")
	}
	long := strings.Repeat("x", 10_000)
	var links []imagetest.Entry
	for i := range 3 {
		links = append(links, imagetest.Symlink(fmt.Sprint(i), long))
	}
	f.write("links.tar", string(imagetest.Tar(t, links...)),
		"deep.tar", string(imagetest.Tar(t, imagetest.File(strings.Repeat("a/", 100_000)+"f", 0o644, ""))))
	for _, instructions := range []string{
		"ENV B=${A//x/$A}", `ENV B=${A//x/"}"$A}`, strings.Repeat("ENV A=$A$A\n", 20), strings.Repeat("ENV A=$A$A\n", 9),
		"ADD links.tar /", "ADD deep.tar /", "WORKDIR $A", "COPY links/*/*x /",
	} {
		_, err := f.try("FROM scratch\nENV A=" + long + "\n" + instructions)
		assert.ErrorIs(t, err, sandbox.ErrLimit, instructions)
	}
	f.build("FROM scratch\nENV A=" + long + "\nENV B=${A//x/y}${A//x/z}${A//x/_}")
}

func TestAParentsModeIsInTheKey(t *testing.T) {
	f := newFixture(t)
	f.write("p/f", "")
	f.build("FROM scratch\nCOPY --parents p/f /")
	require.NoError(t, os.Chmod(filepath.Join(f.opts.Context, "p"), 0o700))
	_, entries := f.export(f.build("FROM scratch\nCOPY --parents p/f /"))
	assert.Equal(t, []string{"p/ 700", "p/f"}, entries)
}

func TestTheConfigurationIsTheDockerfiles(t *testing.T) {
	f := newFixture(t)
	f.opts.Args, f.opts.Target = map[string]string{"GIVEN": "given"}, "wanted"
	const dockerfile = `ARG FIRST=scratch
FROM $FIRST AS parent
ONBUILD LABEL inherited=yes
CMD ["dropped"]
FROM parent AS wanted
ARG FIRST GIVEN=default
ENV A="$FIRST $GIVEN" \
    B=${MISSING:-b}
SHELL ["/bin/other", "-c"]
ENTRYPOINT serve
EXPOSE 80-81 53/udp
VOLUME /data
USER app
STOPSIGNAL SIGINT
HEALTHCHECK --interval=2s CMD check
FROM parent
RUN never`
	img := f.build(dockerfile)
	config, _ := f.export(img)
	text, err := json.Marshal(config.Config)
	require.NoError(t, err)
	assert.JSONEq(t, `{
		"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "A=scratch given", "B=b"],
		"Entrypoint": ["/bin/other", "-c", "serve"], "Shell": ["/bin/other", "-c"], "User": "app", "WorkingDir": "/",
		"ExposedPorts": {"80/tcp": {}, "81/tcp": {}, "53/udp": {}}, "Volumes": {"/data": {}}, "StopSignal": "SIGINT",
		"Labels": {"inherited": "yes"}, "Healthcheck": {"Test": ["CMD-SHELL", "check"], "Interval": 2000000000}}`, string(text))
	assert.Equal(t, img, f.build("\ufeff"+strings.ReplaceAll(dockerfile, "\n", "\r\n")), "as saved on Windows")
}

func TestAStepRunsAgainOnlyWhenItsInputsChange(t *testing.T) {
	f := newFixture(t)
	f.write("used", "1", "other", "1")
	const dockerfile = `FROM base
RUN echo $RANDOM$RANDOM >/first
COPY used /
RUN cat used >/second
ARG VALUE
RUN --mount=source=other,target=/other cat /other /second >/third`
	ran := func() []int {
		f.build(dockerfile)
		return f.ran
	}
	_, err := f.try("FROM base\nRUN echo $RANDOM$RANDOM >/first\nRUN false")
	require.Error(t, err)
	assert.Equal(t, []int{4, 6}, ran(), "a failure leaves the earlier steps cached")
	f.write("used", "1", "unused", "")
	assert.Empty(t, ran(), "a file's time does not count")
	f.write("other", "2")
	assert.Equal(t, []int{6}, ran())
	f.opts.Args = map[string]string{"VALUE": "new"}
	assert.Equal(t, []int{6}, ran())
	f.write("used", "2")
	assert.Equal(t, []int{4, 6}, ran())
	assert.Equal(t, "22", f.run(f.create(sandbox.Spec{Image: "built:app"}), "cat /third"))
	f.opts.NoCacheFrom = 4
	assert.Equal(t, []int{4, 6}, ran())
	f.opts.NoCache = true
	assert.Equal(t, []int{2, 4, 6}, ran())
}

func TestAddDownloadsThroughTheGateway(t *testing.T) {
	f := newFixture(t)
	f.opts.Spec.Egress = egress.Policy{Allow: []string{"files.test"}, Routes: []egress.Route{{
		Host: "files.test:80", Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/moved" {
				http.Redirect(w, r, "http://elsewhere.test/", http.StatusFound)
			}
			fmt.Fprint(w, "fetched")
		}),
	}}}
	_, entries := f.export(f.build("FROM scratch\nADD http://files.test/dir/name /d/"))
	assert.Equal(t, []string{"d/", "d/name 600 fetched"}, entries)
	assert.Equal(t, []int{2}, f.ran, "it has a log")
	f.build("FROM scratch\nADD --checksum=" + digest.FromString("fetched").String() + " http://files.test/name /")
	_, err := f.try("FROM scratch\nADD --checksum=" + digest.FromString("other").String() + " http://files.test/name /")
	assert.ErrorContains(t, err, "has the digest")
	_, err = f.try("FROM scratch\nADD http://files.test/moved /")
	assert.ErrorContains(t, err, "elsewhere.test:80")
}

func TestALateSecretIsInNoLayer(t *testing.T) {
	f := newFixture(t)
	const value = "dummy-late-value-0123456789"
	f.opts.LateSecrets = map[string]egress.Source{"KEY": egress.Func(func(context.Context) (string, error) { return value, nil })}
	img := f.build("FROM base\nRUN --mount=type=secret,id=KEY wc -c </run/secrets/KEY >/size")
	_, entries := f.export(img)
	assert.Equal(t, []string{fmt.Sprint("size ", len(value))}, entries)
	_, err := f.try("FROM base\nRUN --mount=type=secret,id=KEY,env=A echo $A; wget http://$A.test/")
	failure, isStep := errors.AsType[*build.StepError](err)
	require.True(t, isStep)
	assert.Contains(t, string(failure.Output), "****")
	assert.NotContains(t, err.Error()+string(failure.Output), value)
	_, err = f.try("FROM base\nRUN --mount=type=secret,id=KEY cp /run/secrets/KEY /kept")
	assert.ErrorIs(t, err, sandbox.ErrSecret)
	_, err = f.try("FROM base\nRUN --mount=type=secret,id=KEY --mount=type=cache,target=/c cp /run/secrets/KEY /c/")
	assert.ErrorIs(t, err, sandbox.ErrSecret)
	f.build("FROM base\nRUN --mount=type=cache,target=/c [ ! -s /c/KEY ]")
}

func TestAFailedStepCanBeEntered(t *testing.T) {
	f := newFixture(t)
	var seen sandbox.Result
	f.opts.OnFailure = func(ctx context.Context, sb sandbox.Sandbox, cmd sandbox.Cmd) {
		cmd.Args = []string{"sh", "-c", "echo $NAME $(cat half)"}
		seen, _ = sb.Exec(ctx, cmd)
	}
	_, err := f.try("FROM base\nARG NAME=value\nWORKDIR /w\nRUN echo done >half; false")
	require.Error(t, err)
	assert.Equal(t, "value done\n", string(seen.Stdout))
}

func TestAnImageSaysHowToStartIt(t *testing.T) {
	f := newFixture(t)
	sb := f.create(sandbox.Spec{Image: f.build(`FROM base
EXPOSE 8080
HEALTHCHECK --interval=100ms --retries=3 CMD cat /ready
ENTRYPOINT ["sh", "-c"]
CMD ["touch /ready; nc -ll -p 8080 -e true"]`).Ref})
	assert.ErrorIs(t, sb.WaitForHealth(t.Context()), sandbox.ErrUnhealthy)
	startup := sb.Info().Startup
	p, err := sb.Start(t.Context(), sandbox.Cmd{Args: startup.Args()})
	require.NoError(t, err)
	defer p.Detach()
	require.NoError(t, sb.WaitForPort(t.Context(), startup.Ports[0]))
	assert.NoError(t, sb.WaitForHealth(t.Context()))
}
