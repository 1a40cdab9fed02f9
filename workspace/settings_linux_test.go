package workspace_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/workspace"
)

func TestSettingsAreLeftOutByWhatTheyHold(t *testing.T) {
	harmless := files{
		"1/.env.example":       "PORT=3000\nAPI_KEY=your-key-here\nSECRET=\nDB=postgres://user:password@localhost/db\n",
		"2/.env.local.sample":  "\ufeffTOKEN=changeme\r\nOPENAI_API_KEY=sk-xxxxxxxxxxxxxxxxxxxxxxxx\r\n",
		"3/.npmrc":             "engine-strict=true\n//mirror.test/:_authToken=${NPM_TOKEN}\n",
		"4/.yarnrc.yml":        "nodeLinker: node-modules\nnpmAlwaysAuth: true\n",
		"5/pip.conf":           "[global]\nindex-url = https://mirror.test/simple\n",
		"6/NuGet.Config":       `<packageSources><add key="own" value="https://mirror.test/v3" /></packageSources>`,
		"7/.env.test.template": "",
	}
	secret := files{
		"a/.env.example":      "API_KEY=dummy-3f9aK2x7Qm\n",
		"b/.env.example":      "ANYTHING=a1B2c3D4e5F6g7H8dummy9\n",
		"c/.env.sample":       "DB=postgres://me:d7Um4mY9x@db.test/db\n",
		"d/.npmrc":            "# //mirror.test/:_authToken=dummy\n",
		"e/.npmrc":            "\xff\xfe" + strings.Join(strings.Split("_auth=dummy\r\n", ""), "\x00") + "\x00",
		"f/.yarnrc":           `"//mirror.test/:_authToken" "dummy"`,
		"g/.yarnrc.yml":       "npmAuthToken:\n  dummy\n",
		"h/pip.ini":           "index-url = https://dummy@mirror.test/simple",
		"i/.condarc":          "channels: [https://mirror.test/t/dummy/own]",
		"j/nuget.config":      `<add key="ClearTextPassword" value="dummy" />`,
		"k/.npmrc":            strings.Repeat("\n", 64<<10) + "_auth=dummy",
		"n/nuget.config":      `<apikeys><add key="https://mirror.test" value="dummy" /></apikeys>`,
		"o/nuget.config":      `<add key="ClearTextPassword" value="$dummy" />`,
		"p/pip.conf":          "index-url = https://mirror.test/Du3mM6yK2mN5p/simple/",
		"q/pip.conf":          "index-url = https://me:du/mmy@mirror.test/simple",
		"r/.npmrc":            "registry=https://mirror.test/0d1e2a3d-0000-4000-8000-00000000beef",
		"s/.yarnrc":           "_authToken dummy",
		"t/.env.example":      `AUTH_TOKEN_V2="Bearer d1u2mmy"`,
		"u/.env.example":      "DB_PW=d9U2mmY",
		"l/.env.example.save": "", ".aws/.npmrc": "", "m/.env.production": "PORT=1",
	}
	f := newFixture(t)
	f.write(f.host, harmless)
	f.write(f.host, secret)
	f.capture(workspace.Options{})
	for name, text := range harmless {
		assert.Contains(t, f.read(f.guest), name, text)
	}
	for name, text := range secret {
		assert.Equal(t, workspace.Credential, f.leftOut()[name], "%s: %.80q", name, text)
	}

	f.write(f.guest, files{"1/.env.example": "PORT=1\n", ".env.sample": "", "3/.npmrc": "git=./x", "d/.npmrc": "", "to": link + "3/.npmrc"})
	err := f.changes().Apply(t.Context(), workspace.Review{})
	assert.Equal(t, []string{"d/.npmrc", "to"}, named(t, err, workspace.ErrRefused))
	assert.Equal(t, []string{"3/.npmrc"}, named(t, err, workspace.ErrNeedsApproval), "it can name a program")
	require.NoError(t, f.changes().Apply(t.Context(), workspace.Review{Skip: []string{"d", "to", "3"}}))
	assert.Equal(t, "PORT=1\n", f.read(f.host)["1/.env.example"])
}

func TestANewDirectoryThatIgnoresItselfIsNoChange(t *testing.T) {
	f := started(t, files{"old/a": "1"})
	f.write(f.guest, files{
		".venv/.gitignore": "*", ".venv/bin/python": link + "/usr/bin/python3",
		"new/.cache/.gitignore": "# made by a tool\r\n*\r\n", "new/.cache/x": "",
		"logs/.gitignore": "*\n!.gitignore\n", "old/.gitignore": "*", "old/b": "",
	})
	assert.Equal(t, []string{"added logs/.gitignore", "added old/.gitignore", "added old/b"}, summary(f.changes()))
}
