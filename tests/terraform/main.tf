# The endpoint, the region and the keys all come from `quickmatch env`.
provider "aws" {}

variable "runtime" {}
variable "colour" {}

resource "aws_lambda_layer_version" "shared" {
  layer_name          = "planned"
  filename            = "layer.zip"
  source_code_hash    = filebase64sha256("layer.zip")
  compatible_runtimes = [var.runtime]
}

resource "aws_lambda_function" "app" {
  function_name                  = "planned"
  role                           = "arn:aws:iam::000000000000:role/test"
  runtime                        = var.runtime
  handler                        = "edition.handler"
  filename                       = "app.zip"
  source_code_hash               = filebase64sha256("app.zip")
  layers                         = [aws_lambda_layer_version.shared.arn]
  publish                        = true
  timeout                        = 60
  reserved_concurrent_executions = 3
  tags                           = { colour = var.colour }

  environment {
    variables = { COLOUR = var.colour }
  }

  ephemeral_storage {
    size = 1024
  }

  tracing_config {
    mode = "Active"
  }
}

resource "aws_lambda_alias" "live" {
  name             = "live"
  function_name    = aws_lambda_function.app.function_name
  function_version = aws_lambda_function.app.version
}

resource "aws_lambda_permission" "bucket" {
  statement_id   = "bucket"
  function_name  = aws_lambda_function.app.function_name
  qualifier      = aws_lambda_alias.live.name
  action         = "lambda:InvokeFunction"
  principal      = "s3.amazonaws.com"
  source_arn     = "arn:aws:s3:::bucket"
  source_account = "000000000000"
}

resource "aws_lambda_function_url" "live" {
  function_name      = aws_lambda_function.app.function_name
  qualifier          = aws_lambda_alias.live.name
  authorization_type = "NONE"
}

resource "aws_lambda_function_event_invoke_config" "live" {
  function_name          = aws_lambda_function.app.function_name
  qualifier              = aws_lambda_alias.live.name
  maximum_retry_attempts = 1
}
