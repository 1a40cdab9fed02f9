module github.com/sandbox/sandbox

go 1.26.8
