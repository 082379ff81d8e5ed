// A function on the stock aws-lambda-go. To deploy it:
//
//	CGO_ENABLED=0 go build -o build/bootstrap && quickmatch deploy build --name hello-go
package main

import (
	cryptorand "crypto/rand"
	"math/rand/v2"

	"github.com/aws/aws-lambda-go/lambda"
)

type event struct {
	Name string `json:"name"`
}

type draws struct {
	Crypto string `json:"crypto"`
	Math   uint64 `json:"math"`
}

type reply struct {
	Message string `json:"message"`
	Calls   int    `json:"calls"`
	// Clones have init's draws in common, and none of their own.
	Init  draws `json:"init"`
	Drawn draws `json:"drawn"`
}

var (
	atInit = draw()
	calls  int
)

func draw() draws {
	return draws{Crypto: cryptorand.Text(), Math: rand.Uint64()}
}

func greet(request event) (reply, error) {
	calls++
	return reply{"Hello, " + request.Name + "!", calls, atInit, draw()}, nil
}

func main() {
	lambda.Start(greet)
}
